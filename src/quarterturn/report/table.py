"""A sweep's results as a table of text."""

from collections.abc import Mapping
from typing import Any

_VERDICTS = {"better": "better", "worse": "WORSE", "unclear": ""}


def results_table(results: Mapping[str, Any]) -> str:
    """Every row has the unadapted error beside the method's, and the interval of their difference."""
    several_seeds = len(results["seeds"]) > 1
    rows = [
        [
            "shift",
            "severity",
            "kind",
            "method",
            "images",
            "error %",
            "vs none",
            "95% interval",
            "ms/image",
            "",
        ]
    ]
    for row in (*results["cells"], *results["means"]):
        shift = row.get("shift") or f"mean of {len(row['shifts'])}"
        method = f"{row['method']} (seed {row['seed']})" if several_seeds and "seed" in row else row["method"]
        line = [
            shift,
            str(row["severity"] or "-"),
            row["kind"],
            method,
            f"{row['images']:,}",
            f"{row['error']:.1f}",
        ]
        cost = f"{1000 * row['seconds'] / row['images']:.1f}"
        if row["method"] == "none":
            rows.append([*line, "", "", cost, ""])
        else:
            interval = "[{:+.1f}, {:+.1f}]".format(*row["interval"])
            rows.append([*line, f"{row['difference']:+.1f}", interval, cost, _VERDICTS[row["verdict"]]])
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    lines = [f"{results['model']['name']} on {results['data']['name']}, {results['stream']} order"]
    for row_text in rows:
        cells = (
            f"{text:{side}{width}}" for text, side, width in zip(row_text, "<><<>>>>><", widths, strict=True)
        )
        lines.append("  ".join(cells).rstrip())
    lines += [f"mCE of {method}: {value:.1f}" for method, value in results["mce"].items()]
    return "\n".join(lines)
