"""Video files and live sources, through PyAV."""

import re
from collections.abc import Iterator
from typing import Any

import numpy as np

from quarterturn.data.decode import require_within_limit
from quarterturn.errors import UnreadableInput, import_extra

VIDEO_SUFFIXES = frozenset({
    ".mp4", ".m4v", ".mov", ".mkv", ".webm", ".avi", ".mpg", ".mpeg",
    ".ts", ".mts", ".wmv", ".flv", ".3gp", ".mjpeg",
})  # fmt: skip
_TIMEOUT_SECONDS = 20
_SLACK_SECONDS = 0.5


def is_url(source: str) -> bool:
    return "://" in source


def public_name(source: str) -> str:
    """A URL without its login and query, where cameras carry passwords; a path as it is."""
    if not is_url(source):
        return source
    scheme, _, rest = source.partition("://")
    login, _, address = rest.rpartition("@")
    # An "@" after a "?" may end a login or lie within a query, so neither side of it is safe to show.
    return f"{scheme}://{'...' if '?' in login else re.split('[?#]', address)[0]}"


def read_frames(source: str, every: int = 1) -> Iterator[tuple[int, np.ndarray]]:
    """(number, pixels) of each `every`-th frame, as a player shows it."""
    av = import_extra("av", "video")
    # A file may be a playlist in disguise; it must not reach the network.
    location, options = (source, {}) if is_url(source) else (f"file:{source}", {"protocol_whitelist": "file"})
    try:
        with av.open(location, options=options, timeout=_TIMEOUT_SECONDS) as container:
            if not container.streams.video:
                raise UnreadableInput("it has no video track")
            stream = container.streams.video[0]
            if (codec := stream.codec_context) is None:
                raise UnreadableInput("FFmpeg has no decoder for its video; convert it to H.264")
            require_within_limit(codec.width, codec.height)
            number, played = 0, 0.0
            for number, frame in enumerate(container.decode(stream), 1):
                if (number - 1) % every == 0:
                    yield number - 1, _as_shown(frame, stream.sample_aspect_ratio or 1)
                if frame.pts is not None:
                    played = (frame.pts - (stream.start_time or 0) + frame.duration) * stream.time_base
            if number == 0 or played < _declared_seconds(container, stream) - _SLACK_SECONDS:
                raise UnreadableInput(f"it is cut short after {number:,} frames")
    except (av.FFmpegError, UnreadableInput) as error:
        cause = getattr(error, "strerror", None) or error
        raise UnreadableInput(f"{public_name(source)}: {cause}") from None


def _declared_seconds(container: Any, stream: Any) -> float:
    """How long the header says that the video track is; 0 if it does not say."""
    if container.format.name == "avi":
        return stream.frames * stream.time_base
    if "mp4" in container.format.name:
        return (stream.duration or 0) * stream.time_base
    # Matroska has a length for the whole file only, which a sound track may set.
    alone = "matroska" in container.format.name and len(container.streams) == 1
    return ((container.duration or 0) - (container.start_time or 0)) / 1e6 if alone else 0


def _as_shown(frame: Any, pixel_aspect: float) -> np.ndarray:
    pixels = frame.to_ndarray(format="rgb24", width=round(frame.width * pixel_aspect), height=frame.height)
    if (matrix := frame.side_data.get("DISPLAYMATRIX")) is not None:
        # A stored pixel (x, y) is shown at (a x + c y, b x + d y): any turn, with or without a mirror.
        a, b, _, c, d = np.frombuffer(bytes(matrix), np.int32)[:5].tolist()
        across, down = (a, d) if abs(a) >= abs(b) else (c, b)
        pixels = pixels if abs(a) >= abs(b) else pixels.transpose(1, 0, 2)
        pixels = pixels[:: -1 if down < 0 else 1, :: -1 if across < 0 else 1]
    return np.ascontiguousarray(pixels)
