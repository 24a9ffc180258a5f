"""What an adapter tells its user about the stream."""

from dataclasses import dataclass

from quarterturn.adapt.guard import Event


@dataclass(frozen=True)
class Status:
    """`activity` is "off", "per-image", "watching" (for a shift) or "adapting".

    `shift` is how far the recent pictures lie from the source domain, in standard deviations of a
    source picture, once the method has measured that. `events` are the latest of the guard's `alarms`.
    `advice` says what would make the method work better.
    """

    method: str
    seen: int
    activity: str
    shift: float | None
    discarded: int
    alarms: int
    events: tuple[Event, ...]
    advice: str | None

    def events_since(self, earlier: "Status") -> list[Event]:
        return [event for event in self.events if event.image > earlier.seen]

    def __str__(self) -> str:
        parts = [self.activity]
        if self.shift is not None:
            parts.append(f"shift {self.shift:.1f}")
        if self.alarms:
            parts.append(f"guard alarms {self.alarms:,}")
        return ", ".join(parts)
