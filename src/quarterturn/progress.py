"""Progress on standard error: a bar on a terminal, an occasional line in a log."""

import time
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import timedelta
from typing import Protocol

from rich.console import Console
from rich.progress import MofNCompleteColumn, Progress, TextColumn

_LOG_SECONDS = 30


class Advance(Protocol):
    def __call__(self, amount: int, note: str = "") -> None: ...


@contextmanager
def progress_bar(title: str, total: int | None, shown: bool, done: int = 0) -> Iterator[Advance]:
    """Yield a function, safe to call from any thread, that records finished work."""
    console = Console(stderr=True, markup=False, highlight=False, soft_wrap=True)
    columns = [*Progress.get_default_columns(), MofNCompleteColumn()]
    bar = Progress(
        *columns,
        TextColumn("{task.fields[note]}", markup=False),
        console=console,
        disable=not (shown and console.is_terminal),
        redirect_stdout=False,
        transient=True,
    )
    task = bar.add_task(title, total=total, completed=done, note="")
    started = logged = time.monotonic()

    def advance(amount: int, note: str = "") -> None:
        nonlocal logged
        bar.update(task, advance=amount, note=note)
        if shown and not console.is_terminal and time.monotonic() - logged > _LOG_SECONDS:
            logged = time.monotonic()
            count = f"{bar.tasks[0].completed:,.0f}" + (f"/{total:,}" if total else "")
            console.print(f"{title} {count} after {timedelta(seconds=int(logged - started))} {note}")

    with bar:
        yield advance
