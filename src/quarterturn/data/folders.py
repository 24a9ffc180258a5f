"""Finding pictures in folders."""

import os
import re
import warnings
from collections.abc import Iterator, Set
from pathlib import Path

from quarterturn.data.decode import IMAGE_SUFFIXES
from quarterturn.data.image_set import ImageSet
from quarterturn.errors import InputError, warn_skipped

# Pictures that we cannot decode are listed too, so that they are named and not silently missed.
PICTURE_SUFFIXES = IMAGE_SUFFIXES | {".heic", ".heif", ".jxl", ".dng", ".cr2", ".cr3", ".nef", ".arw"}
_CLUTTER = ("__MACOSX", "@eaDir", "$RECYCLE.BIN", "Thumbs.db", "desktop.ini")


def natural_key(name: str) -> tuple[list[str | int], str]:
    """Sorts frame 2 before frame 10."""
    parts = re.split(r"([0-9]+)", name.casefold())
    return [int(part) if index % 2 else part for index, part in enumerate(parts)], name


def visible_names(folder: Path) -> list[str]:
    names = (name for name in os.listdir(folder) if not name.startswith(".") and name not in _CLUTTER)
    return sorted(names, key=natural_key)


def walk(folder: Path, suffixes: Set[str] = PICTURE_SUFFIXES) -> Iterator[Path]:
    """The visible files with those suffixes, at any depth, in natural order."""
    others: list[str] = []
    for path in _files(folder, frozenset()):
        if path.suffix.lower() in suffixes:
            yield path
        else:
            others.append(path.name)
    if others:
        warnings.warn(
            f"{folder}: passed over {len(others):,} files not named as pictures, such as {others[0]}",
            stacklevel=1,
        )


def _files(folder: Path, above: frozenset[Path]) -> Iterator[Path]:
    if (real := folder.resolve()) in above:  # a link back to a parent
        return
    try:
        names = visible_names(folder)
    except OSError as error:
        warn_skipped(f"{folder}: {error.strerror}")
        return
    for name in names:
        path = folder / name
        yield from _files(path, above | {real}) if path.is_dir() else [path]


def read_folder(folder: Path) -> ImageSet:
    """Labelled by first subfolder if every picture is in one; otherwise unlabelled."""
    paths = list(walk(folder))
    if not paths:
        raise InputError(f"{folder} holds no images")
    places = [path.relative_to(folder).parts for path in paths]
    if loose := [place[0] for place in places if len(place) == 1]:
        stray = f" ({loose[0]} is in no subfolder)" if len(loose) < len(places) else ""
        return ImageSet(f"{folder}{stray}", paths)
    return ImageSet.from_names(str(folder), paths, [place[0] for place in places])
