"""The entry point: one line for a user's mistake, and an exit status that says what happened."""

import os
import signal
import sys
import warnings
from collections.abc import Sequence
from typing import Any

from cyclopts import CycloptsError

from quarterturn.cli.commands import app
from quarterturn.errors import InputError, SkippedInput
from quarterturn.report.rows import printable

MISTAKE, SKIPPED_INPUT, INTERRUPTED, PIPE_CLOSED = 2, 3, 130, 141


def _say(message: object) -> None:
    print(f"quarterturn: {printable(str(message))}", file=sys.stderr)


def run(arguments: Sequence[str]) -> int:
    said: dict[str, type[Warning]] = {}

    def show(message: Warning | str, category: type[Warning], *_: Any, **__: Any) -> None:
        if str(message) not in said:
            said[str(message)] = category
            _say(message)

    with warnings.catch_warnings():
        warnings.simplefilter("always", SkippedInput)
        warnings.showwarning = show
        try:
            app(list(arguments), print_error=False, exit_on_error=False, result_action="return_value")
        except CycloptsError as error:
            _say(f"{' '.join(str(error).split())} See --help.")
            return MISTAKE
        except BrokenPipeError:
            # Otherwise Python complains again when it flushes at exit.
            os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
            return PIPE_CLOSED
        except (InputError, OSError) as error:
            _say(error)
            return MISTAKE
        except KeyboardInterrupt:
            _say("interrupted")
            return INTERRUPTED
    # torchrun takes any other status for a crash, and may start the job again.
    return SKIPPED_INPUT if SkippedInput in said.values() and "TORCHELASTIC_RUN_ID" not in os.environ else 0


def main() -> None:
    # A service manager's stop should save the state, as Ctrl-C does.
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    sys.stdout.reconfigure(errors="backslashreplace")  # type: ignore[union-attr]
    sys.exit(run(sys.argv[1:]))
