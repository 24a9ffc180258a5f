"""A set of pictures that can be read in any order, with or without labels."""

import hashlib
import unicodedata
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from quarterturn.data.pixels import each_image
from quarterturn.data.prefetch import prefetch
from quarterturn.errors import InputError, UnreadableInput, some_of, warn_skipped

Prepare = Callable[[np.ndarray], np.ndarray]


@dataclass(frozen=True, eq=False)
class ImageSet:
    """`images` is an array (N, H, W, 3), or a list of paths or of single pictures.

    `labels` index `classes`, or the model's classes where the set has no names of its own.
    `shuffled` says that the order is already random, so that any first part is a fair sample.
    """

    name: str
    images: Sequence[Any] | np.ndarray
    labels: np.ndarray | None = None
    classes: tuple[str, ...] | None = None
    shuffled: bool = False
    skipped: dict[str, str] = field(default_factory=dict, repr=False)

    def __post_init__(self) -> None:
        if len(self.images) == 0:
            raise InputError(f"{self.name} holds no images")
        if self.labels is None:
            return
        labels = np.asarray(self.labels)
        if labels.shape != (len(self),) or labels.dtype.kind not in "iu":
            raise InputError(
                f"{self.name} has {len(self):,} images, so it needs as many integer labels, "
                f"not {labels.dtype} of shape {labels.shape}"
            )
        if labels.min() < 0 or (self.classes is not None and labels.max() >= len(self.classes)):
            raise InputError(f"{self.name} has labels that name no class")
        object.__setattr__(self, "labels", labels.astype(np.int64))

    @classmethod
    def from_names(cls, name: str, paths: Sequence[Path], names: Sequence[str]) -> "ImageSet":
        classes, labels = np.unique([unicodedata.normalize("NFC", n) for n in names], return_inverse=True)
        return cls(name, paths, labels, tuple(classes.tolist()))

    def __len__(self) -> int:
        return len(self.images)

    def require_labels(self) -> np.ndarray:
        if self.labels is None:
            raise InputError(
                f"{self.name} has no labels; put every image in its class's subfolder, or use a CSV of "
                "path and label, or NAME.npy with NAME_labels.npy beside it"
            )
        return self.labels

    def subset(self, indices: np.ndarray) -> "ImageSet":
        labels = None if self.labels is None else self.labels[indices]
        return replace(self, images=[self.images[index] for index in indices], labels=labels)

    def anchored(self) -> "ImageSet":
        """With absolute paths, for a process that works in another folder."""
        if isinstance(self.images, np.ndarray):
            return self
        images = [Path(item).absolute() if isinstance(item, str | Path) else item for item in self.images]
        return replace(self, images=images)

    def for_classes(self, classes: Sequence[str], descriptions: Sequence[str] = ()) -> "ImageSet":
        """The same set, ready to judge a model of those `classes`.

        Its labels then index them, unless it is a set that judges in coarser classes of its own.
        """
        labels = self.require_labels()
        if self.classes is not None:
            labels = match_names(self.name, self.classes, classes, descriptions)[labels]
        elif all(name.isdecimal() for name in classes):  # the classes' names are themselves numbers
            numbers, labels = np.unique(labels, return_inverse=True)
            names = [str(int(name)) for name in classes]
            labels = match_names(self.name, list(map(str, numbers)), names)[labels]
        elif labels.max() >= len(classes):
            raise InputError(
                f"{self.name} has the label {labels.max()}, but the model has {len(classes)} classes"
            )
        return replace(self, labels=labels, classes=tuple(classes))

    def judge(self, index: int, probabilities: np.ndarray) -> tuple[np.ndarray, int]:
        """A model's answer for that picture in terms of `classes`, and the label to hold it against."""
        return probabilities, self.require_labels()[index]

    def read(
        self, indices: Iterable[int], prepare: Prepare, batch_size: int = 64
    ) -> Iterator[tuple[np.ndarray, list[np.ndarray]]]:
        """Batches of (indices, prepared pictures). A damaged file is named once, and left out."""
        order = np.fromiter(indices, np.int64)
        load = partial(self._load, prepare)
        if len(order) and isinstance(self.images[order[0]], np.ndarray):
            cuts = range(batch_size, len(order), batch_size)
            batches: Iterable[list[Any]] = (list(map(load, part)) for part in np.split(order, cuts))
        else:
            batches = prefetch((partial(load, index) for index in order), batch_size)
        for batch in batches:
            if readable := [pair for pair in batch if pair is not None]:
                yield np.array([index for index, _ in readable]), [image for _, image in readable]

    def read_all(self, indices: Iterable[int], prepare: Prepare) -> tuple[np.ndarray, list[np.ndarray]]:
        batches = list(self.read(indices, prepare))
        kept = np.array([index for part, _ in batches for index in part], np.int64)
        return kept, [image for _, part in batches for image in part]

    def sample(self, indices: Iterable[int], prepare: Prepare) -> list[np.ndarray]:
        """Those of the pictures that can be read, which must be at least one."""
        if not (images := self.read_all(indices, prepare)[1]):
            raise InputError(f"none of the chosen images in {self.name} can be read")
        return images

    def _load(self, prepare: Prepare, index: int) -> tuple[int, np.ndarray] | None:
        item = self.images[index]
        try:
            (image,) = each_image(item)
        except UnreadableInput as error:
            if str(item) not in self.skipped:
                self.skipped[str(item)] = str(error)
                warn_skipped(error)
            return None
        return index, prepare(image)

    def digest(self, preface: str = "") -> str:
        """SHA-256 of the labels and pixels; files count by name, size and modification time."""
        content = hashlib.sha256(preface.encode())
        for item in self.images:
            if isinstance(item, str | Path):
                stat = Path(item).stat() if Path(item).exists() else None
                content.update(ascii((Path(item).name, stat and (stat.st_size, stat.st_mtime_ns))).encode())
            else:
                content.update(np.asarray(item).tobytes())
        if self.labels is not None:
            content.update(self.labels.tobytes())
        return content.hexdigest()


def match_names(
    owner: str, names: Sequence[str], classes: Sequence[str], descriptions: Sequence[str] = ()
) -> np.ndarray:
    """Each name's index among `classes`: as spelt, or else ignoring case where that is unambiguous."""

    def folded(name: str) -> str:
        return unicodedata.normalize("NFC", name).casefold().replace("_", " ")

    loose: dict[str, set[int]] = {}
    for spellings in (classes, descriptions):
        for index, name in enumerate(spellings):
            loose.setdefault(folded(name), set()).add(index)
    exact = {name: {index} for index, name in enumerate(classes)}
    matches = [exact.get(name) or loose.get(folded(name), set()) for name in names]
    if unknown := [name for name, found in zip(names, matches, strict=True) if len(found) != 1]:
        raise InputError(
            f"{owner} has classes that the model lacks: {some_of(unknown)}; "
            f"rename them to the model's: {some_of(classes, 10)}"
        )
    return np.array([min(found) for found in matches])
