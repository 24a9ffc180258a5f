"""ImageNet-Vid-Robust (Shankar et al., 2019): video frames, each with a set of right answers."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np

from quarterturn.data.image_set import ImageSet
from quarterturn.errors import InputError

_ANCHORS = "metadata/pmsets.json"


@dataclass(frozen=True, eq=False)
class AnchorFrames(ImageSet):
    """`covers` gives, for each of ImageNet's classes in order, the class here that covers it, or -1."""

    label_sets: Mapping[Path, Sequence[int]] = field(default_factory=dict, repr=False)
    covers: Mapping[str, int] = field(default_factory=dict, repr=False)

    def for_classes(self, classes: Sequence[str], descriptions: Sequence[str] = ()) -> "AnchorFrames":
        if set(classes) == set(self.covers):
            return replace(self, covers={name: self.covers[name] for name in classes})
        if len(classes) != len(self.covers):
            raise InputError(
                f"{self.name} needs a model of ImageNet's {len(self.covers):,} classes, not {len(classes):,}"
            )
        return self

    def judge(self, index: int, probabilities: np.ndarray) -> tuple[np.ndarray, int]:
        """A class scores as the likeliest one that it covers, and any of the frame's labels is right."""
        assert self.classes is not None
        merged = np.zeros(len(self.classes) + 1, np.float32)
        np.maximum.at(merged, list(self.covers.values()), probabilities)
        merged = merged[:-1] / max(merged[:-1].sum(), np.finfo(np.float32).tiny)
        return merged, max(sorted(self.label_sets[self.images[index]]), key=merged.__getitem__)

    def digest(self, preface: str = "") -> str:
        return super().digest(preface + json.dumps([list(self.label_sets.values()), self.covers]))


def is_vid_robust(folder: Path) -> bool:
    return (folder / _ANCHORS).is_file()


def read_vid_robust(folder: Path) -> AnchorFrames:
    def table(name: str) -> Any:
        try:
            return json.loads((folder / name).read_bytes())
        except (OSError, ValueError) as error:
            raise InputError(f"{folder / name} cannot be read ({error}); unpack the data again") from error

    anchors, labels, wnids = map(table, (_ANCHORS, "metadata/labels.json", "misc/wnid_map.json"))
    indexes = [table(f"misc/{name}_class_index.json") for name in ("imagenet", "imagenet_vid")]
    try:
        fine, coarse = ([index[str(number)] for number in range(len(index))] for index in indexes)
        numbers = {wnid: number for number, (wnid, _) in enumerate(coarse)}
        covers = {wnid: numbers[wnids[wnid]] if wnid in wnids else -1 for wnid, _ in fine}
        sets = {
            folder.absolute() / frame: [numbers[coarse[each][0]] for each in labels[frame]]
            for frame in anchors
        }
        first, names = np.array([each[0] for each in sets.values()]), tuple(name for _, name in coarse)
    except (LookupError, TypeError, ValueError) as error:
        raise InputError(f"the maps in {folder} disagree ({error!r}); unpack the data again") from error
    return AnchorFrames(str(folder), list(sets), first, names, label_sets=sets, covers=covers)
