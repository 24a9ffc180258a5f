"""From a DATA argument, a name or a path, to pictures."""

import os
from dataclasses import dataclass, field, replace
from pathlib import Path

from quarterturn.data import cifar
from quarterturn.data.arrays import read_arrays
from quarterturn.data.atomic import PathLike
from quarterturn.data.downloads import Download, data_root
from quarterturn.data.folders import read_folder, visible_names
from quarterturn.data.image_set import ImageSet
from quarterturn.data.label_table import TABLE_SUFFIXES, read_label_table
from quarterturn.data.released import GENERATED_MARK, Released, find_cifar_c, find_imagenet_c
from quarterturn.data.vid_robust import AnchorFrames, is_vid_robust, read_vid_robust
from quarterturn.errors import InputError

Data = PathLike | ImageSet

_TORONTO = "https://www.cs.toronto.edu/~kriz"
_CIFAR_10_1 = "https://github.com/modestyachts/CIFAR-10.1/blob/master/datasets"
DOWNLOADS = {
    "cifar10": Download(
        "cifar-10-batches-bin",
        f"{_TORONTO}/cifar-10-binary.tar.gz",
        "sha256:c4a38c50a1bc5f3a1c5537f2155ab9d68f9f25eb1ed8d9ddda3db29a59bca1dd",
    ),
    "cifar100": Download(
        "cifar-100-binary",
        f"{_TORONTO}/cifar-100-binary.tar.gz",
        "sha256:58a81ae192c23a4be8b1804d68e518ed807d710a4eb253b1f2a199162a40d8ec",
    ),
    "cifar10-c": Download(
        "CIFAR-10-C",
        "https://zenodo.org/record/2535967/files/CIFAR-10-C.tar",
        "sha256:c72763e101c723b7c507b96205f7e938912a5d587376173b825850cf3cb876a7",
    ),
    "cifar100-c": Download(
        "CIFAR-100-C",
        "https://zenodo.org/record/3555552/files/CIFAR-100-C.tar",
        "md5:11f0ed0f1191edbf9fa23466ae6021d3",
    ),
    "cifar10.1": Download(
        "CIFAR-10.1/cifar10.1_v6_data.npy",
        f"{_CIFAR_10_1}/cifar10.1_v6_data.npy?raw=true",
        "sha256:2997188e5816f5bd545dc77771b6227828c28146049fcecf3fa10775474cacc6",
    ),
}
_CIFAR_10_1_LABELS = Download(
    "CIFAR-10.1/cifar10.1_v6_labels.npy",
    f"{_CIFAR_10_1}/cifar10.1_v6_labels.npy?raw=true",
    "sha256:ae40beda001693674edc94d925ee8268cfe68905f8f9aff800c8dcdfcd6c9448",
)
_SPLIT_FOLDERS = {"train": ("train", "training"), "test": ("test", "testing", "val", "valid", "validation")}


@dataclass(frozen=True)
class Benchmark:
    """Clean test pictures, files of corrupted ones, or both. `kind` says who made those files.

    `standard` names the published benchmark that this is, if any.
    """

    name: str
    clean: ImageSet | None
    released: Released = field(default_factory=dict)
    standard: str | None = None
    kind: str = "released"

    def count_pictures(self) -> int:
        """In one test set. The corrupted ones are copies of the same pictures, so any of them tells."""
        return len(self.clean or self.released[min(self.released)]())


def open_data(data: Data, split: str, labelled: bool = True) -> ImageSet:
    """`split` is "train" or "test"; it matters only for data that has both."""
    if isinstance(data, ImageSet):
        return data
    if isinstance(data, str) and data in DOWNLOADS:
        return _open_named(data, split)
    path = Path(data).expanduser()
    if path.is_dir():
        return _open_folder(path, split)
    if not path.exists():
        raise InputError(f"no data at {path}; give a path, or one of {', '.join(DOWNLOADS)}")
    if path.suffix.lower() in TABLE_SUFFIXES:
        return read_label_table(path, labelled)
    if path.suffix.lower() == ".npy":
        return read_arrays(path, labelled)
    raise InputError(f"{path} is not a data set; give a folder, a CSV of path and label, or a .npy file")


def open_benchmark(data: Data) -> Benchmark:
    if isinstance(data, ImageSet):
        return Benchmark(data.name, data)
    if isinstance(data, str) and (corrupted := DOWNLOADS.get(f"{data.removesuffix('-c')}-c")):
        clean = open_data(data.removesuffix("-c"), "test")
        folder = corrupted.fetch() if data.endswith("-c") else data_root() / corrupted.path
        return Benchmark(data, clean, find_cifar_c(folder, clean.classes), data.removesuffix("-c"))
    name, path = os.fspath(data), Path(data).expanduser()
    if data not in DOWNLOADS and path.is_dir():
        if released := find_cifar_c(path, None):
            return Benchmark(name, None, released)
        if released := find_imagenet_c(path):
            ours = (path / GENERATED_MARK).exists()
            standard, kind = (None, "generated") if ours else ("imagenet", "released")
            return Benchmark(name, None, released, standard, kind)
    clean = open_data(data, "test")
    return Benchmark(name, clean, standard=name if data in DOWNLOADS else _recognise(clean))


def _recognise(data: ImageSet) -> str | None:
    if isinstance(data, AnchorFrames):
        return "vid-robust"
    first = data.images[0]
    return (
        "imagenet"
        if isinstance(first, Path) and first.name.startswith("ILSVRC2012_val") and len(data) == 50_000
        else None
    )


def _open_named(name: str, split: str) -> ImageSet:
    if name.endswith("-c"):
        raise InputError(f"{name} is many corrupted test sets, for bench only; use {name[:-2]}")
    if name == "cifar10.1":
        _CIFAR_10_1_LABELS.fetch()
        return replace(read_arrays(DOWNLOADS[name].fetch()), name=name, classes=cifar.CIFAR10_CLASSES)
    present = (data_root() / layout.folder for layout in cifar.LAYOUTS if layout.dataset == name)
    folder = next(filter(Path.is_dir, present), None) or DOWNLOADS[name].fetch()
    return _open_folder(folder, split)


def _open_folder(folder: Path, split: str) -> ImageSet:
    if is_vid_robust(folder):
        return read_vid_robust(folder)
    for layout in cifar.LAYOUTS:
        for place in (folder, folder / layout.folder):
            if (place / layout.names).is_file() and (place / layout.test).is_file():
                return layout.read(place, split)
    present = {name.casefold(): folder / name for name in visible_names(folder) if (folder / name).is_dir()}
    parts = {
        key: next((present[name] for name in names if name in present), None)
        for key, names in _SPLIT_FOLDERS.items()
    }
    # A lone `train` is the class of that name.
    return read_folder((parts[split] if all(parts.values()) else None) or folder)
