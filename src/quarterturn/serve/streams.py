"""A server's streams: an adapter each, in memory while it is in use and on disk otherwise."""

import logging
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any, Self

from quarterturn.adapt.adapter import Adapter
from quarterturn.adapt.status import Status
from quarterturn.errors import InputError
from quarterturn.serve.limits import Limits, Refusal
from quarterturn.serve.state_folder import StateFolder

_NAME_BYTES = 64
# A save is due after half the promised time, and looked for twice as often. The rest is for the writing.
_DUE, _LOOK = 0.5, 0.25
_log = logging.getLogger("quarterturn")


@dataclass(eq=False)
class Slot:
    """One stream. `changed` is the time of the first change that is not yet on disk."""

    name: str
    lock: threading.Lock = field(default_factory=threading.Lock)
    adapter: Adapter | None = None
    status: Status | None = None
    used: float = 0
    changed: float | None = None
    save_error: str | None = None

    def describe(self) -> dict[str, Any]:
        known = asdict(status) if (status := self.status) else {}
        return {
            "name": self.name,
            **known,
            "in_memory": self.adapter is not None,
            "save_error": self.save_error,
        }


class Streams:
    """Safe to use from any thread. `open_adapter` resumes the given file, if there is one."""

    def __init__(
        self, open_adapter: Callable[[Path | None], Adapter], folder: Path | None, limits: Limits
    ) -> None:
        self._open_adapter, self._limits = open_adapter, limits
        self._folder = None if folder is None else StateFolder(folder)
        self._slots = {name: Slot(name) for name in (self._folder.names() if self._folder else ())}
        self._naming, self._loading, self._closed = threading.Lock(), threading.Lock(), threading.Event()
        self._keeper = threading.Thread(target=self._keep, daemon=True)

    def __enter__(self) -> Self:
        self._keeper.start()
        return self

    def __exit__(self, *_: object) -> None:
        self._closed.set()
        self._keeper.join()
        for slot in self.slots():
            with slot.lock:
                self._save(slot)
        if self._folder:
            self._folder.release()
        if errors := self.save_errors():
            raise InputError(f"the latest learning is lost in {len(errors)} of the streams; {errors[0]}")

    def slots(self) -> list[Slot]:
        with self._naming:
            return list(self._slots.values())

    def save_errors(self) -> list[str]:
        return [error for slot in self.slots() if (error := slot.save_error)]

    def admit(self, name: str) -> None:
        """Refuse at once a new stream that could not be had."""
        if name in self._slots:
            return
        # Bytes that are not UTF-8 all arrive as the replacement character.
        if not name.isprintable() or "\ufffd" in name or len(name.encode()) > _NAME_BYTES:
            raise Refusal(
                400, f"a stream's name must be printable UTF-8, and at most {_NAME_BYTES} bytes long"
            )
        most = (
            self._limits.max_streams
            if self._folder
            else min(self._limits.max_streams, self._limits.max_loaded)
        )
        if len(self._slots) >= most:
            raise Refusal(429, f"the server has its limit of {most:,} streams; delete one")

    @contextmanager
    def adapting(self, name: str) -> Iterator[tuple[Adapter, Slot]]:
        """The stream's adapter, for the caller alone. A new name starts a stream."""
        with self._holding(name, create=True) as slot:
            adapter = self._load(slot)
            yield adapter, slot
            self._note_change(slot)

    def inspect(self, name: str) -> dict[str, Any]:
        if (slot := self._slots.get(name)) and slot.status:
            return slot.describe()
        with self._holding(name) as slot:
            slot.status = self._load(slot).status
            return slot.describe()

    def reset(self, name: str) -> dict[str, Any]:
        with self._holding(name) as slot:
            self._load(slot, replace_unusable=True).reset()
            self._note_change(slot)
            self._save(slot)
            return slot.describe()

    def delete(self, name: str) -> None:
        with self._holding(name) as slot:
            if self._folder:
                self._folder.file(name).unlink(missing_ok=True)
            self._forget(slot)

    @contextmanager
    def _holding(self, name: str, create: bool = False) -> Iterator[Slot]:
        while True:
            with self._naming:
                if name not in self._slots:
                    if not create:
                        raise Refusal(404, f"there is no stream {name!r}")
                    self.admit(name)
                slot = self._slots.setdefault(name, Slot(name))
            with slot.lock:
                if self._slots.get(name) is not slot:  # deleted while we waited
                    continue
                try:
                    yield slot
                except BaseException:
                    if slot.status is None and not (self._folder and self._folder.file(name).exists()):
                        self._forget(slot)
                    raise
                # The keeper passes over a stream that is in use, and a busy one always is.
                self._save_if_due(slot)
                return

    def _forget(self, slot: Slot) -> None:
        slot.adapter = slot.changed = None
        with self._naming:
            del self._slots[slot.name]

    def _note_change(self, slot: Slot) -> None:
        assert slot.adapter is not None
        slot.status, slot.used = slot.adapter.status, time.monotonic()
        slot.changed = slot.changed or slot.used

    def _load(self, slot: Slot, replace_unusable: bool = False) -> Adapter:
        if slot.adapter is not None:
            return slot.adapter
        with self._loading:
            self._make_room()
            if self._folder:
                self._folder.require_usable()
            try:
                slot.adapter = self._open_adapter(self._folder.file(slot.name) if self._folder else None)
            except InputError as error:
                if not (self._folder and replace_unusable):
                    raise Refusal(409, f"{error}. Resetting the stream sets that file aside") from error
                self._folder.set_aside(slot.name)
                slot.adapter = self._open_adapter(None)
            slot.used = time.monotonic()
            return slot.adapter

    def _make_room(self) -> None:
        loaded = sorted((slot for slot in self.slots() if slot.adapter), key=lambda slot: slot.used)
        if len(loaded) < self._limits.max_loaded:
            return
        for slot in loaded:
            with _if_free(slot) as free:
                if free and self._unload(slot):
                    return
        cause = next(iter(self.save_errors()), "all are in use")
        raise Refusal(503, f"no more than {self._limits.max_loaded:,} streams fit in memory, and {cause}")

    def _unload(self, slot: Slot) -> bool:
        """False if that would lose anything."""
        self._save(slot)
        if unloads := self._folder is not None and slot.changed is None:
            slot.adapter = None
        return unloads

    def _save_if_due(self, slot: Slot) -> None:
        if slot.changed and time.monotonic() - slot.changed > _DUE * self._limits.save_seconds:
            self._save(slot)

    def _save(self, slot: Slot) -> None:
        if not (self._folder and slot.adapter and slot.changed):
            return
        try:
            slot.adapter.save(self._folder.file(slot.name))
        except (OSError, InputError) as error:
            if slot.save_error is None:
                _log.error("stream %r cannot be saved, and stays in memory: %s", slot.name, error)
            slot.changed, slot.save_error = time.monotonic(), f"stream {slot.name!r} cannot be saved: {error}"
        else:
            slot.changed = slot.save_error = None

    def _keep(self) -> None:
        limits = self._limits
        while self._folder and not self._closed.wait(_LOOK * min(limits.save_seconds, limits.idle_seconds)):
            for slot in self.slots():
                with _if_free(slot) as free:
                    if not free:
                        continue
                    self._save_if_due(slot)
                    if slot.save_error is None and time.monotonic() - slot.used > limits.idle_seconds:
                        self._unload(slot)


@contextmanager
def _if_free(slot: Slot) -> Iterator[bool]:
    free = slot.lock.acquire(blocking=False)
    try:
        yield free
    finally:
        if free:
            slot.lock.release()
