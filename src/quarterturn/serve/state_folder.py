"""The folder in which a server keeps its streams."""

import re
from pathlib import Path

import filelock

from quarterturn.data.atomic import remove_drafts, require_writable
from quarterturn.errors import InputError
from quarterturn.serve.limits import Refusal


class StateFolder:
    """Held by one server at a time. A file is named for its stream in hexadecimal, so no name is a path."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self._lock = filelock.FileLock(require_writable(path / "server.lock"), thread_local=False)
        try:
            self._lock.acquire(blocking=False)
        except filelock.Timeout:
            raise InputError(f"another server is using {path}; stop it, or choose another folder") from None
        remove_drafts(path)

    def names(self) -> list[str]:
        stems = (file.stem for file in self.path.glob("*.state"))
        names = (bytes.fromhex(stem) for stem in stems if re.fullmatch("([0-9a-f]{2})+", stem))
        return sorted(name.decode(errors="replace") for name in names)

    def file(self, name: str) -> Path:
        return self.path / f"{name.encode().hex()}.state"

    def require_usable(self) -> None:
        try:
            require_writable(self._lock.lock_file)
        except InputError as error:
            raise Refusal(503, str(error)) from error

    def set_aside(self, name: str) -> None:
        """Keep a file that this server cannot use, under a name that it does not read."""
        file = self.file(name)
        file.replace(file.with_suffix(f".{file.stat().st_mtime_ns}.unusable"))

    def release(self) -> None:
        self._lock.release()
