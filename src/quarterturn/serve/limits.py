"""What a server will take on. The command line shows each field as an option."""

from dataclasses import dataclass, fields

from quarterturn.errors import InputError
from quarterturn.settings import require_integer, require_rate


@dataclass(frozen=True, kw_only=True)
class Limits:
    max_body: int = 64_000_000
    """Bytes in one request."""
    max_images: int = 256
    """Images in one request."""
    max_pixels: int = 64_000_000
    """Pixels in one image. A request may hold eight times as many."""
    max_queue: int = 32
    """Requests that are being received, waiting or running."""
    max_streams: int = 1000
    """Streams in all."""
    max_loaded: int = 32
    """Streams in memory. Without --state-dir they all are."""
    upload_seconds: float = 60
    """The time in which a request's body must arrive."""
    save_seconds: float = 10
    """With --state-dir, what a stream has learnt is on disk within this time."""
    idle_seconds: float = 300
    """With --state-dir, a stream leaves memory after this long without an image."""

    def __post_init__(self) -> None:
        for field in fields(self):
            name, value = field.name.replace("_", "-"), getattr(self, field.name)
            if field.type is int:
                require_integer(name, value, 1)
                continue
            require_rate(name, value)
            if value == 0:
                raise InputError(f"{name} must be above 0")


class Refusal(Exception):
    """A request that cannot be met, and the HTTP status that says why."""

    def __init__(self, status: int, reason: str) -> None:
        super().__init__(reason)
        self.status = status
