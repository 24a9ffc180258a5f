"""The commands. Each imports its workflow when it runs, so that `--help` is quick."""

from collections.abc import Callable

from cyclopts import App, Parameter

from quarterturn import __version__
from quarterturn.cli.classifying import predict, serve
from quarterturn.cli.measuring import bench, corrupt, demo, diagnose, report
from quarterturn.cli.training import attach, train

app = App(
    name="quarterturn",
    help="Keep an image classifier accurate when its inputs shift, by training on the test images.",
    version=__version__,
    suppress_keyboard_interrupt=False,
    default_parameter=Parameter(negative=()),
)
# Listed in the order in which a newcomer needs them.
_COMMANDS: list[Callable[..., None]] = [demo, train, attach, predict, bench, diagnose, report, corrupt, serve]
for place, command in enumerate(_COMMANDS):
    app.command(command, sort_key=place)
