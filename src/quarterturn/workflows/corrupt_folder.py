"""`corrupt`: a corrupted copy of a folder, in the ImageNet-C layout."""

import os
from collections import Counter
from collections.abc import Sequence
from functools import partial
from itertools import product
from pathlib import Path

import numpy as np
from PIL import Image

from quarterturn.data.atomic import replacing, write_bytes
from quarterturn.data.decode import read_image
from quarterturn.data.folders import walk
from quarterturn.data.prefetch import prefetch
from quarterturn.data.released import GENERATED_MARK
from quarterturn.errors import InputError, UnreadableInput, warn_skipped
from quarterturn.progress import progress_bar
from quarterturn.settings import require_integer
from quarterturn.shifts.corruptions import corrupt, expand_shifts, require_ready

# The corruptions hold several float64 copies of a picture: about 100 bytes a pixel.
_MAX_PIXELS, _MAX_SIDE = 25_000_000, 8192


def corrupt_folder(
    source: Path,
    out: Path,
    shifts: Sequence[str],
    severities: Sequence[int],
    seed: int = 0,
    size: int | None = None,
    progress: bool = False,
) -> int:
    """Write `out`/SHIFT/SEVERITY/... as PNG, and return how many pictures were read.

    `size` first scales each picture's short side to that many pixels.
    """
    conditions = list(product(expand_shifts(shifts), severities))
    for shift, severity in conditions:
        require_ready(shift, severity, seed)
    if size is not None:
        require_integer("size", size, 8, 4096)
    if not source.exists():
        raise InputError(f"there is no file or folder {source}")
    root = source if source.is_dir() else source.parent
    targets = [out / shift / str(severity) for shift, severity in conditions]
    for target in targets:
        if source.resolve().is_relative_to(target.resolve()) or target.resolve().is_relative_to(
            source.resolve()
        ):
            raise InputError(f"{target} and {source} overlap; choose an output folder outside the input")
    if not (files := list(walk(source)) if source.is_dir() else [source]):
        raise InputError(f"{source} holds no images")
    names = _copy_names([file.relative_to(root) for file in files])

    write_bytes(out / GENERATED_MARK, b"")

    def write_copies(index: int) -> bool:
        try:
            image = _read(files[index], size)
        except UnreadableInput as error:
            warn_skipped(error)
            return False
        for (shift, severity), target in zip(conditions, targets, strict=True):
            pixels = corrupt(image, shift, severity, seed, indices=[index])[0]
            with replacing(target / names[index]) as file:
                Image.fromarray(pixels).save(file, "PNG", compress_level=1)
        return True

    written = 0
    with progress_bar("images", len(files), progress) as advance:
        for batch in prefetch((partial(write_copies, index) for index in range(len(files))), 16):
            written += sum(batch)
            advance(len(batch))
    return written


def _read(path: Path, size: int | None) -> np.ndarray:
    image = read_image(path)
    scale = 1 if size is None else size / min(image.shape[:2])
    height, width = (round(side * scale) for side in image.shape[:2])
    if height * width > _MAX_PIXELS or max(height, width) > _MAX_SIDE:
        raise UnreadableInput(
            f"{path}: over the limit of {_MAX_PIXELS:,} pixels or {_MAX_SIDE} a side; give a smaller size"
        )
    return np.asarray(Image.fromarray(image).resize((width, height), Image.Resampling.BILINEAR))


def _copy_names(paths: Sequence[Path]) -> list[Path]:
    """a.jpg becomes a.png; if that would make two names alike, all keep their suffix: a.jpg.png."""
    short = [path.with_suffix(".png") for path in paths]
    if max(Counter(os.fspath(name).casefold() for name in short).values()) == 1:
        return short
    return [path.with_name(f"{path.name}.png") for path in paths]
