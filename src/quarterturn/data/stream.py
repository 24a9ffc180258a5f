"""INPUT arguments as one stream of named pictures."""

import os
import sys
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from quarterturn.data.arrays import map_images
from quarterturn.data.folders import PICTURE_SUFFIXES, walk
from quarterturn.data.image_set import Prepare
from quarterturn.data.label_table import TABLE_SUFFIXES, read_label_table
from quarterturn.data.pixels import each_image
from quarterturn.data.prefetch import prefetch
from quarterturn.data.video import VIDEO_SUFFIXES, is_url, public_name, read_frames
from quarterturn.errors import InputError, UnreadableInput, warn_skipped


class Picture(NamedTuple):
    """`frame` numbers the pictures of a video or an array."""

    source: str
    frame: int | None
    pixels: np.ndarray


_Entry = tuple[str, int | None, Any]


def read_stream(
    inputs: Iterable[str], prepare: Prepare, batch_size: int, every: int = 1
) -> Iterator[list[Picture]]:
    """Batches, in order. "-" stands for paths on standard input. Damaged files are named and left out."""
    sources = list(inputs)
    for source in sources:
        if source != "-" and not is_url(source) and not os.path.exists(source):
            raise InputError(f"there is no file or folder {source}")

    def load(source: str, frame: int | None, item: Any) -> Picture | None:
        try:
            (image,) = each_image(item)
        except UnreadableInput as error:
            warn_skipped(error)
            return None
        except InputError as error:
            warn_skipped(f"{source}: {error}")
            return None
        return Picture(source, frame, prepare(image))

    def jobs() -> Iterator[Callable[[], Picture | None]]:
        for source in sources:
            for name in _standard_input() if source == "-" else [source]:
                yield from (partial(load, *entry) for entry in _entries(name, every))

    for batch in prefetch(jobs(), batch_size):
        if readable := [picture for picture in batch if picture is not None]:
            yield readable


def _standard_input() -> Iterator[str]:
    # A reader of our own: Python aborts at exit if a thread is still blocked on `sys.stdin`'s.
    with open(sys.stdin.fileno(), encoding="utf-8-sig", errors="surrogateescape", closefd=False) as lines:
        yield from (line.rstrip("\n") for line in lines if line.strip())


def _entries(source: str, every: int) -> Iterator[_Entry]:
    path = Path(source)
    suffix = path.suffix.lower()
    try:
        if not is_url(source) and path.is_dir():
            for file in walk(path, PICTURE_SUFFIXES | VIDEO_SUFFIXES):
                yield from _entries(str(file), every)
        elif is_url(source) or suffix in VIDEO_SUFFIXES:
            yield from ((public_name(source), *frame) for frame in read_frames(source, every))
        elif suffix == ".npy":
            # Mapped anew for each picture, or the pages already read would pile up in memory.
            for row in range(len(map_images(path))):
                yield source, row, map_images(path)[row].copy()
        elif suffix in TABLE_SUFFIXES:
            yield from ((str(file), None, file) for file in read_label_table(path, labelled=False).images)
        else:
            yield source, None, path
    except UnreadableInput as error:
        warn_skipped(error)
