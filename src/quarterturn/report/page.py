"""The files of a report, made from a folder of saved results alone."""

import base64
import io
import json
from functools import cache
from pathlib import Path
from typing import Any

import jinja2
import matplotlib
import safetensors.numpy
from matplotlib.figure import Figure

from quarterturn.data.atomic import PathLike, write_bytes
from quarterturn.errors import InputError
from quarterturn.report import RESULTS_VERSION
from quarterturn.report.figures import Run, each_figure
from quarterturn.report.table import TEXT_COLUMNS, as_csv, as_latex, as_markdown, tables, title
from quarterturn.report.verdict import verdicts

# A fixed salt makes the same results give the same page. A "$" in a name is no formula.
_DRAWING: dict[Any, Any] = {"svg.hashsalt": "quarterturn", "text.parse_math": False, "font.size": 9}


def write_report(folder: PathLike, exports: bool = False) -> Path:
    """Write report.html there, and with `exports` also tables/ and figures/. Returns the page's path."""
    source = Path(folder, "results.json")
    if not source.is_file():
        raise InputError(f"there is no {source}; give the --out folder of bench, diagnose or demo")
    try:
        results = json.loads(source.read_bytes())
        if (version := results["format_version"]) > RESULTS_VERSION:
            raise InputError(f"{source} has format version {version}; upgrade quarterturn")
        run = Run(results, cache(lambda name: safetensors.numpy.load_file(Path(folder, name))))
        with matplotlib.rc_context(_DRAWING):
            files = _files(run, exports)
    except InputError:
        raise
    except (ValueError, LookupError, TypeError, safetensors.SafetensorError) as error:
        raise InputError(f"the results in {folder} are damaged ({error!r}); run bench again") from error
    for name, content in files.items():
        write_bytes(Path(folder, name), content)
    return Path(folder, "report.html")


def _files(run: Run, exports: bool) -> dict[str, bytes]:
    results, figures, named_tables = run.results, list(each_figure(run)), tables(run.results)
    template = jinja2.Template(Path(__file__).with_name("page.html").read_text("utf-8"), autoescape=True)
    page = template.render(
        results=results,
        title=title(results),
        verdicts=verdicts(results),
        figures=[
            (name, caption, base64.b64encode(_drawn(each, "svg")).decode()) for name, caption, each in figures
        ],
        tables=named_tables,
        text_columns=TEXT_COLUMNS,
    )
    texts, drawings = {"report.html": page}, {}
    if exports:
        forms = {"csv": as_csv, "md": as_markdown, "tex": as_latex}
        texts |= {
            f"tables/{name}.{end}": forms[end](each) for name, each in named_tables.items() for end in forms
        }
        drawings = {f"figures/{name}.pdf": _drawn(each, "pdf") for name, _, each in figures}
    # A file's name need not be valid Unicode.
    return {name: text.encode(errors="backslashreplace") for name, text in texts.items()} | drawings


def _drawn(figure: Figure, form: str) -> bytes:
    file = io.BytesIO()
    figure.savefig(file, format=form, metadata={"Date" if form == "svg" else "CreationDate": None})
    return file.getvalue()
