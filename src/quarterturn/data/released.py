"""The released corruption benchmarks: CIFAR-10-C, CIFAR-100-C and the ImageNet-C layout."""

from collections.abc import Callable
from functools import partial
from pathlib import Path

from quarterturn.data.arrays import map_array, map_images
from quarterturn.data.folders import read_folder, visible_names
from quarterturn.data.image_set import ImageSet
from quarterturn.errors import InputError

# The file that tells our own corrupted copies from a released benchmark.
GENERATED_MARK = ".generated-by-quarterturn"
SEVERITIES = (1, 2, 3, 4, 5)
# By (corruption, severity); a set is opened only when it is needed.
Released = dict[tuple[str, int], Callable[[], ImageSet]]


def find_cifar_c(folder: Path, classes: tuple[str, ...] | None) -> Released:
    """`<corruption>.npy`, each with the five severities one after another, and `labels.npy`."""
    if not (folder / "labels.npy").is_file():
        return {}

    def read(file: Path, severity: int) -> ImageSet:
        images, labels = map_images(file), map_array(folder / "labels.npy")
        if len(images) % len(SEVERITIES) or len(images) != len(labels):
            raise InputError(f"{file} must hold five equal severities, and as many rows as labels.npy")
        count = len(images) // len(SEVERITIES)
        rows = slice((severity - 1) * count, severity * count)
        return ImageSet(str(file), images[rows], labels[rows], classes, shuffled=True)

    files = [file for file in folder.glob("*.npy") if file.stem != "labels"]
    return {(file.stem, level): partial(read, file, level) for file in files for level in SEVERITIES}


def find_imagenet_c(folder: Path) -> Released:
    """`<corruption>/<severity>/<class>/<file>`, perhaps inside the archives' `noise/`, `blur/`, ..."""
    groups = [folder, *(folder / name for name in ("noise", "blur", "weather", "digital", "extra"))]
    return {
        (name, severity): partial(read_folder, group / name / str(severity))
        for group in groups
        if group.is_dir()
        for name in visible_names(group)
        for severity in SEVERITIES
        if _holds_class_folders(group / name / str(severity))
    }


def _holds_class_folders(folder: Path) -> bool:
    return folder.is_dir() and any((folder / name).is_dir() for name in visible_names(folder))
