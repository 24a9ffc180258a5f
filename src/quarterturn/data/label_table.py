"""A CSV of path and label, as spreadsheets save it."""

import csv
import io
import math
from collections import Counter
from pathlib import Path

from charset_normalizer import from_bytes

from quarterturn.data.folders import PICTURE_SUFFIXES
from quarterturn.data.image_set import ImageSet
from quarterturn.errors import InputError

TABLE_SUFFIXES = (".csv", ".tsv")
_LABEL_HEADINGS = ("label", "labels", "class", "class name", "class_name", "category", "target")
_ENDINGS = tuple(PICTURE_SUFFIXES)

Rows = list[tuple[int, dict[int, str]]]


def read_label_table(path: Path, labelled: bool = True) -> ImageSet:
    """Paths count from the table's folder. A table of paths alone is an unlabelled set."""
    readings = from_bytes(path.read_bytes(), cp_isolation=["utf_8", "utf_16", "cp1252"], threshold=math.inf)
    # Nearly any bytes are valid Windows-1252, so that reading comes last.
    text = min(readings, key=lambda reading: reading.encoding == "cp1252", default=None)
    if text is None:
        raise InputError(f"{path} is not text; save it as CSV (UTF-8)")
    try:
        rows = max((_split(str(text), delimiter) for delimiter in ",;\t|"), key=_tidiness)
    except csv.Error as error:
        raise InputError(f"{path} is not a CSV file: {error}") from error
    if not (columns := _path_columns(rows)):
        raise InputError(f"{path} names no image files; it needs a column of paths such as cats/1.jpg")
    path_column = columns.most_common(1)[0][0]
    start = next(at for at, (_, cells) in enumerate(rows) if _is_path(cells.get(path_column, "")))
    # Rows under a recognised heading are data, whatever their file names end in.
    start = next((at + 1 for at in range(start) if _has_label_heading(rows[at][1])), start)
    heading = rows[start - 1][1] if start else {}
    body = [(line, cells) for line, cells in rows[start:] if cells != heading]
    label_column = _label_column(path, heading, body, path_column) if labelled else None
    for line, cells in body:
        if path_column not in cells or (label_column is not None and label_column not in cells):
            raise InputError(f"{path}, line {line}: a path or a label is missing; fill in or delete the row")
    files = [_locate(path.parent, cells[path_column]) for _, cells in body]
    if label_column is None:
        return ImageSet(str(path), files)
    return ImageSet.from_names(str(path), files, [cells[label_column] for _, cells in body])


def _split(text: str, delimiter: str) -> Rows:
    """The rows that hold anything, as (line number, filled cells by column)."""
    reader = csv.reader(io.StringIO(text, newline=""), delimiter=delimiter, skipinitialspace=True)
    filled = ({at: cell.strip() for at, cell in enumerate(row) if cell.strip()} for row in reader)
    return [(reader.line_num, cells) for cells in filled if cells]


def _is_path(cell: str) -> bool:
    return cell.lower().endswith(_ENDINGS)


def _path_columns(rows: Rows) -> Counter[int]:
    return Counter(at for _, cells in rows for at, cell in cells.items() if _is_path(cell))


def _tidiness(rows: Rows) -> tuple[int, bool]:
    """The right delimiter yields the most paths, and splits every one of their rows."""
    with_paths = [cells for _, cells in rows if any(map(_is_path, cells.values()))]
    return len(with_paths), all(len(cells) > 1 for cells in with_paths)


def _has_label_heading(cells: dict[int, str]) -> bool:
    return len(cells) > 1 and any(cell.casefold() in _LABEL_HEADINGS for cell in cells.values())


def _label_column(path: Path, heading: dict[int, str], body: Rows, path_column: int) -> int | None:
    named = [at for at, cell in heading.items() if cell.casefold() in _LABEL_HEADINGS]
    counters = [at for at, cell in heading.items() if cell.casefold() in ("id", "index", "#")]
    candidates = named or list({at for _, cells in body for at in cells} - {path_column, *counters})
    if len(candidates) > 1:
        raise InputError(f"{path}: several columns could hold the labels; head just one of them 'label'")
    return candidates[0] if candidates else None


def _locate(folder: Path, written: str) -> Path:
    return folder / written.replace("\\", "/")
