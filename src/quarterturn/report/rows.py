"""Predictions as lines of text, written as they come."""

import csv
import io
import json
from collections.abc import Mapping
from typing import Any

Row = Mapping[str, Any]


def printable(text: str) -> str:
    """With control characters spelt out, so that a file name cannot steer the terminal."""
    return "".join(c if c.isprintable() else ascii(c)[1:-1] for c in text)


def format_row(row: Row, style: str, first: bool) -> str:
    """One prediction, after the header if it is the first."""
    if style == "jsonl":
        return json.dumps(row)
    flat = _flatten(row)
    if style == "csv":
        text = io.StringIO()
        cells = [as_spreadsheet_text(value) for value in flat.values()]
        # "\r\n" makes the writer quote a name that holds either character.
        csv.writer(text, lineterminator="\r\n").writerows([list(flat), cells] if first else [cells])
        return text.getvalue().removesuffix("\r\n").replace("\r\n", "\n", first)
    answers = [("label" if rank == 0 else f"label {rank + 1}", top) for rank, top in enumerate(row["top"])]
    answers.append(("unadapted", row["unadapted"]))
    source = row["source"] if row["frame"] is None else f"{row['source']} #{row['frame']}"
    cells = [f"{printable(a.get('description', a['label'])):<18} {a['confidence']:6.1%}" for _, a in answers]
    header = "   ".join([*(f"{title:<25}" for title, _ in answers), "source"])
    return (f"{header}\n" if first else "") + "   ".join([*cells, printable(source)])


def _flatten(row: Row) -> dict[str, Any]:
    flat = {"source": row["source"], "frame": row["frame"], **row["top"][0]}
    flat |= {f"unadapted_{key}": value for key, value in row["unadapted"].items()}
    for rank, answer in enumerate(row["top"][1:], 2):
        flat |= {f"{key}_{rank}": value for key, value in answer.items()}
    return flat


def as_spreadsheet_text(value: Any) -> Any:
    """A spreadsheet runs a cell that starts like a formula, unless an apostrophe comes first."""
    starts_formula = isinstance(value, str) and value.lstrip().startswith(("=", "+", "-", "@"))
    return f"'{value}" if starts_formula or str(value).startswith(("\t", "\r")) else value
