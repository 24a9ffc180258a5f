"""What the results amount to, in plain sentences."""

from collections.abc import Mapping
from typing import Any

from quarterturn.report.table import Results

_VERBS = {"better": "helps", "worse": "does harm", "unclear": "makes no clear difference"}


def verdicts(results: Results) -> list[tuple[str, str]]:
    """Each sentence, after "better", "worse" or "unclear"."""
    if not results["cells"]:
        return [("unclear", _without_labels(results["diagnostics"][0]))]
    pooled = {(row["method"], row["severity"]) for row in results["means"]}
    # Whatever no mean covers, and any harm that a mean would hide.
    alone = [
        c for c in results["cells"] if (c["method"], c["severity"]) not in pooled or c["verdict"] == "worse"
    ]
    rows = [row for row in (*results["means"], *alone) if row["method"] != "none"] or [
        *results["means"],
        *alone,
    ]
    return [(row["verdict"], _with_labels(row)) for row in rows]


def _with_labels(row: Mapping[str, Any]) -> str:
    shifts = row.get("shifts") or [row["shift"]]
    where = f"{len(shifts)} corruptions" if len(shifts) > 1 else shifts[0]
    where = f"under {where} at severity {row['severity']}" if row["severity"] else "on the images as they are"
    if row["method"] == "none":
        return f"Unadapted, the error {where} is {row['error']:.1f}%, on {row['images']:,} images."
    low, high = row["interval"]
    return (
        f"{row['method']} {_VERBS[row['verdict']]} {where}: error goes from {row['unadapted_error']:.1f}% to "
        f"{row['error']:.1f}% ({row['difference']:+.1f} points; 95% interval {low:+.1f} to {high:+.1f}). "
        f"It fixed {row['fixed']:,} and broke {row['broken']:,} of {row['images']:,} images."
    )


def _without_labels(row: Mapping[str, Any]) -> str:
    sentences = ["Without labels, whether adaptation helps cannot be known."]
    if "shift_size" in row:
        size = row["shift_size"]
        sentences.append(
            f"The images' spectra are {'un' * (size > 1)}like the source's (shift size {size:.1f})."
        )
    sentences += [f"{name} changes {share:.1f}% of the answers." for name, share in row["changed"].items()]
    return " ".join([*sentences, "Label a few hundred images to see whether the changes are for the better."])
