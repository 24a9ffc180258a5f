"""CIFAR-10 and CIFAR-100, in the official binary and Python layouts."""

import codecs
import pickle
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from quarterturn.data.image_set import ImageSet
from quarterturn.errors import InputError

CIFAR10_CLASSES = (
    "airplane", "automobile", "bird", "cat", "deer", "dog", "frog", "horse", "ship", "truck",
)  # fmt: skip
_PIXEL_BYTES = 3 * 32 * 32


class _ArraysOnly(pickle.Unpickler):
    """The Python layout is pickled; building arrays is all that it needs to do."""

    def find_class(self, module: str, name: str) -> Any:
        allowed = {
            "numpy.core.multiarray._reconstruct": np.empty(0).__reduce__()[0],
            "numpy.ndarray": np.ndarray,
            "numpy.dtype": _byte_dtype,
            "_codecs.encode": codecs.encode,
        }
        qualified = f"{module}.{name}".replace("numpy._core", "numpy.core")
        if qualified not in allowed:
            raise pickle.UnpicklingError(f"it refers to {qualified}, which could run code")
        return allowed[qualified]


def _byte_dtype(code: str, *_: object) -> np.dtype:
    # An object dtype would let the file's bytes be used as pointers.
    if code != "u1":
        raise pickle.UnpicklingError(f"it holds an array of type {code}, not of bytes")
    return np.dtype("u1", copy=True)


def _unpickle(path: Path, *keys: str) -> list[Any]:
    with path.open("rb") as file:
        try:
            content = _ArraysOnly(file, encoding="latin1").load()
            return [content[key] for key in keys]
        except Exception as error:  # a damaged pickle can raise nearly anything
            raise InputError(f"{path} is not a CIFAR file: {error}") from error


@dataclass(frozen=True)
class Layout:
    dataset: str
    folder: str
    train: tuple[str, ...]
    test: str
    names: str
    label_prefix: str = ""

    def read(self, folder: Path, split: str) -> ImageSet:
        files = self.train if split == "train" else (self.test,)
        planes, labels = zip(*(self._read_batch(folder / name) for name in files), strict=True)
        images = np.concatenate(planes).reshape(-1, 3, 32, 32).transpose(0, 2, 3, 1)
        return ImageSet(
            self.dataset,
            np.ascontiguousarray(images),
            np.concatenate(labels).astype(np.int64),
            self._read_classes(folder),
            shuffled=True,
        )

    def _read_classes(self, folder: Path) -> tuple[str, ...]:
        path = folder / self.names
        if path.suffix == ".txt":
            return tuple(path.read_text(encoding="utf-8-sig").split())
        return tuple(_unpickle(path, f"{self.label_prefix}label_names")[0])

    def _read_batch(self, path: Path) -> tuple[np.ndarray, np.ndarray]:
        if path.suffix != ".bin":
            planes, labels = _unpickle(path, "data", f"{self.label_prefix}labels")
            return planes, np.asarray(labels)
        # CIFAR-100 stores the coarse label before the fine one.
        label_bytes = 2 if self.label_prefix else 1
        content = np.fromfile(path, np.uint8)
        if content.size % (label_bytes + _PIXEL_BYTES):
            raise InputError(f"{path} ends in the middle of an image; download it again")
        records = content.reshape(-1, label_bytes + _PIXEL_BYTES)
        return records[:, label_bytes:], records[:, label_bytes - 1]


_BATCHES = tuple(f"data_batch_{number}" for number in range(1, 6))
LAYOUTS = (
    Layout(
        "cifar10",
        "cifar-10-batches-bin",
        tuple(f"{name}.bin" for name in _BATCHES),
        "test_batch.bin",
        "batches.meta.txt",
    ),
    Layout("cifar10", "cifar-10-batches-py", _BATCHES, "test_batch", "batches.meta"),
    Layout("cifar100", "cifar-100-binary", ("train.bin",), "test.bin", "fine_label_names.txt", "fine_"),
    Layout("cifar100", "cifar-100-python", ("train",), "test", "meta", "fine_"),
)
