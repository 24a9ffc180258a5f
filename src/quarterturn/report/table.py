"""Results as tables: aligned text, CSV, Markdown and LaTeX."""

import csv
import io
import re
from collections.abc import Mapping
from typing import Any

import numpy as np

from quarterturn.report.paper import paper_error
from quarterturn.report.rows import as_spreadsheet_text, printable

Results = Mapping[str, Any]
Table = list[list[str]]
TEXT_COLUMNS = ("shift", "kind", "method", "verdict")
_VERDICTS = {"better": "better", "worse": "WORSE", "unclear": ""}
_LATEX = {"\\": r"\textbackslash{}", "~": r"\textasciitilde{}", "^": r"\textasciicircum{}", "[": "{[}"}


def tables(results: Results) -> dict[str, Table]:
    """By name, each with its header first."""
    found = {
        "results": [_scores(results, row) for row in (*results["cells"], *results["means"])],
        "diagnostics": list(map(_diagnostics, results.get("diagnostics", ()))),
    }
    return {name: _as_table(rows) for name, rows in found.items() if rows}


def title(results: Results) -> str:
    return f"{results['model']['name']} on {results['data']['name']}, {results['stream']} order"


def results_table(results: Results) -> str:
    """Every row has the unadapted error beside the method's, and the interval of their difference."""
    lines = [printable(title(results)), "\n\n".join(map(_aligned, tables(results).values()))]
    return "\n".join(lines + [f"mCE of {method}: {value:.1f}" for method, value in results["mce"].items()])


def as_csv(table: Table) -> str:
    text = io.StringIO()
    # A signed number is no formula.
    number = re.compile(r"[+-]?[\d,.]+(e[+-]\d+)?").fullmatch
    rows = ([c.replace(",", "") if number(c) else as_spreadsheet_text(c) for c in row] for row in table)
    csv.writer(text).writerows(rows)
    return text.getvalue()


def as_markdown(table: Table) -> str:
    header, *rows = ([re.sub(r"([\\|<>*`_\[\]])", r"\\\1", printable(c)) for c in row] for row in table)
    rule = ["---" if name in TEXT_COLUMNS else "---:" for name in table[0]]
    return "".join(f"| {' | '.join(row)} |\n" for row in (header, rule, *rows))


def as_latex(table: Table) -> str:
    def escaped(cell: str) -> str:
        return re.sub(
            r"[\\~^\[&%$#_{}]", lambda found: _LATEX.get(found[0], "\\" + found[0]), printable(cell)
        )

    header, *rows = (" & ".join(map(escaped, row)) + r" \\" for row in table)
    sides = "".join("l" if name in TEXT_COLUMNS else "r" for name in table[0])
    return "\n".join([rf"\begin{{tabular}}{{{sides}}}", header, r"\hline", *rows, r"\end{tabular}", ""])


def _scores(results: Results, row: Mapping[str, Any]) -> dict[str, str]:
    seed = f" (seed {row['seed']})" if len(results["seeds"]) > 1 and "seed" in row else ""
    adapted, papers = row["method"] != "none", paper_error(results, row)
    return {
        "shift": row.get("shift") or f"mean of {len(row['shifts'])}",
        "severity": str(row["severity"] or ""),
        "kind": row["kind"],
        "method": row["method"] + seed,
        "images": f"{row['images']:,}",
        "error %": f"{row['error']:.1f}",
        "paper's": "" if papers is None else f"{papers:.1f}",
        "vs none": f"{row['difference']:+.1f}" * adapted,
        "95% interval": "[{:+.1f}, {:+.1f}]".format(*row["interval"]) * adapted,
        "ms/image": f"{1000 * row['seconds'] / row['images']:.1f}",
        "verdict": _VERDICTS[row["verdict"]],
    }


def _diagnostics(row: Mapping[str, Any]) -> dict[str, str]:
    cells = {"shift": row["shift"], "severity": str(row["severity"] or ""), "images": f"{row['images']:,}"}
    titles = {"shift_size": "shift size", "rotation_error": "rotation error %"}
    cells |= {heading: f"{row[key]:.1f}" for key, heading in titles.items() if key in row}
    if gradients := row.get("gradients"):
        cells |= {
            "aligned images %": f"{100 * np.mean(np.array(gradients['inner']) > 0):.0f}",
            "inner product": f"{np.mean(gradients['inner']):+.3g}",
            "cosine": f"{np.mean(gradients['cosine']):+.2f}",
            "batch inner product": f"{gradients['batch_inner']:+.3g}",
            "batch cosine": f"{gradients['batch_cosine']:+.2f}",
        }
    return cells | {f"changed by {name} %": f"{share:.1f}" for name, share in row.get("changed", {}).items()}


def _as_table(rows: list[dict[str, str]]) -> Table:
    header = [name for name in rows[0] if any(row[name] for row in rows)]
    return [header, *([row[name] for name in header] for row in rows)]


def _aligned(table: Table) -> str:
    columns = zip(*table, strict=True)
    forms = [f"{'<' if each[0] in TEXT_COLUMNS else '>'}{max(map(len, each))}" for each in columns]
    return "\n".join("  ".join(map(format, row, forms)).rstrip() for row in table)
