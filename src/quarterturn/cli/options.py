"""Options that several commands share."""

import json
from collections.abc import Collection, Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Annotated, Any, Literal

from cyclopts import Parameter

from quarterturn.errors import InputError

Settings = Annotated[list[str] | None, Parameter(name="--set", json_list=False)]
Seed = Annotated[int, Parameter(help="The same seed, input and machine give the same output.")]


@Parameter(name="*")
@dataclass(frozen=True, kw_only=True)
class Compute:
    device: str = "cpu"
    """cpu, cuda, cuda:N or mps."""
    precision: Literal["auto", "bfloat16", "float32"] = "auto"
    """Of the gradient steps; auto is bfloat16 where the hardware has it. Predictions are float32."""

    def keywords(self) -> dict[str, Any]:
        return asdict(self)


@Parameter(name="*")
@dataclass(frozen=True, kw_only=True)
class Loading:
    weights: Path | None = None
    """Your own weights file, for timm:NAME or torchvision:NAME."""
    classes: Path | None = None
    """A text file of class names, one a line, in the order of the model's outputs."""
    split: str | None = None
    """The module after which the trunk ends; a wrong name lists the valid ones."""

    def keywords(self) -> dict[str, Any]:
        return {name: value for name, value in asdict(self).items() if value is not None}


ON_CPU, AS_SAVED = Compute(), Loading()


def parse_settings(pairs: Sequence[str] | None, options: Collection[str]) -> dict[str, Any]:
    """NAME=VALUE pairs. `options` are the command's own names, which `--set` must not shadow."""
    settings = {}
    for pair in pairs or ():
        name, equals, text = (part.strip() for part in pair.partition("="))
        if not equals:
            raise InputError(f"--set takes NAME=VALUE, such as views=4, not {pair!r}")
        if name in options or name == "self":
            raise InputError(f"{name} is not a setting for --set; see --help for the command's options")
        method, dot, setting = name.rpartition(".")
        settings[method + dot + setting.replace("-", "_")] = _parse_value(text)
    return settings


def _parse_value(text: str) -> Any:
    for parse in (int, float, lambda value: json.loads(value.lower())):
        try:
            return parse(text)
        except ValueError:
            continue
    return text


def parse_integers(name: str, text: str) -> list[int]:
    try:
        return list(dict.fromkeys(int(part) for part in text.split(",")))
    except ValueError:
        raise InputError(
            f"--{name} takes whole numbers joined by commas, such as 1,3,5, not {text!r}"
        ) from None
