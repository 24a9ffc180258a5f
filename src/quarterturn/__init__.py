"""Keep an image classifier accurate when its inputs shift, by training on the test images."""

import importlib
from typing import TYPE_CHECKING, Any

# Python binds a subpackage's name here when it is first imported. Doing that now, and unbinding it,
# leaves the name `train` to the function.
importlib.import_module("quarterturn.train")
del globals()["train"]

if TYPE_CHECKING:
    from quarterturn.adapt.adapter import Adapter
    from quarterturn.adapt.learner import Learner
    from quarterturn.adapt.method import Method
    from quarterturn.adapt.methods.ttt import TTT
    from quarterturn.data.decode import read_image
    from quarterturn.data.image_set import ImageSet
    from quarterturn.errors import InputError
    from quarterturn.models.loading import load
    from quarterturn.models.model import Model
    from quarterturn.models.preprocessing import Preprocessing
    from quarterturn.shifts.corruptions import corrupt
    from quarterturn.workflows.attach import attach
    from quarterturn.workflows.bench import bench
    from quarterturn.workflows.diagnose import diagnose
    from quarterturn.workflows.train import train

__version__ = "0.1.0"
__all__ = [
    "TTT", "Adapter", "ImageSet", "InputError", "Learner", "Method", "Model", "Preprocessing",
    "attach", "bench", "corrupt", "diagnose", "load", "read_image", "train",
]  # fmt: skip

# Imported on first use, because PyTorch takes seconds to start and `--help` should not.
_HOMES = {
    "Adapter": "adapt.adapter",
    "ImageSet": "data.image_set",
    "InputError": "errors",
    "Learner": "adapt.learner",
    "Method": "adapt.method",
    "Model": "models.model",
    "Preprocessing": "models.preprocessing",
    "TTT": "adapt.methods.ttt",
    "attach": "workflows.attach",
    "bench": "workflows.bench",
    "corrupt": "shifts.corruptions",
    "diagnose": "workflows.diagnose",
    "load": "models.loading",
    "read_image": "data.decode",
    "train": "workflows.train",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'quarterturn' has no attribute {name!r}")
    return getattr(importlib.import_module(f"quarterturn.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return __all__
