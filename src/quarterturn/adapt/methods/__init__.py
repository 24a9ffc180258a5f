"""The named methods."""

from collections.abc import Mapping
from typing import Any

from quarterturn.adapt.method import Method
from quarterturn.adapt.methods.auto import Auto
from quarterturn.adapt.methods.auto_single import AutoSingle
from quarterturn.adapt.methods.deyo import DeYO
from quarterturn.adapt.methods.eata import EATA
from quarterturn.adapt.methods.memo import MEMO
from quarterturn.adapt.methods.norm import Norm
from quarterturn.adapt.methods.roid import ROID
from quarterturn.adapt.methods.sar import SAR
from quarterturn.adapt.methods.tent import Tent
from quarterturn.adapt.methods.ttt import TTT
from quarterturn.adapt.methods.ttt_batch_norm import GatedBatchNormTTT
from quarterturn.errors import look_up

_ALL: tuple[Method, ...] = (
    TTT(name="none", steps=0, episodic=True),
    TTT(name="ttt", steps=10, episodic=True),
    TTT(name="ttt-online"),
    GatedBatchNormTTT(name="ttt-bn"),
    Auto(name="auto"),
    AutoSingle(name="auto-single"),
    Norm(name="norm"),
    Tent(name="tent"),
    MEMO(name="memo"),
    EATA(name="eata"),
    SAR(name="sar"),
    DeYO(name="deyo"),
    ROID(name="roid"),
)
METHODS = {method.name: method for method in _ALL}
DEFAULT_METHOD = "auto"


def find_method(method: str | Method, settings: Mapping[str, Any]) -> Method:
    """A named method, or the user's own, with those settings changed."""
    found = method if isinstance(method, Method) else look_up("method", method, METHODS)
    return found.with_settings(settings)
