"""What `bench` and `diagnose` record of a run, and how they save it."""

import json
import platform
from collections.abc import Mapping, Sequence
from datetime import UTC, datetime
from importlib.metadata import version
from pathlib import Path
from typing import Any

from quarterturn import __version__
from quarterturn.adapt.method import Method
from quarterturn.data.atomic import PathLike, write_bytes
from quarterturn.evaluate.sweep import Sweep
from quarterturn.kernels.workers import core_count
from quarterturn.models.model import Model
from quarterturn.models.tensor_file import plain
from quarterturn.report import RESULTS_VERSION


def describe_run(sweep: Sweep, methods: Sequence[Method]) -> dict[str, Any]:
    model, backend = sweep.model, sweep.backend
    libraries = {name: version(name) for name in ("torch", "numpy", "numba", "pillow", "scipy")}
    return {
        "format_version": RESULTS_VERSION,
        "model": {
            "name": model.name,
            "sha256": sweep.model_digest,
            "architecture": model.architecture,
            "classes": model.classes,
            "training": _training(model),
        },
        "methods": {method.name: method.settings() if method.adapts else {} for method in methods},
        "provenance": {
            "finished": datetime.now(UTC).isoformat(timespec="seconds"),
            "versions": {"quarterturn": __version__, "python": platform.python_version(), **libraries},
            "platform": platform.platform(),
            "cores": core_count(),
            "device": str(backend.device),
            "precision": backend.precision,
        },
    }


def _training(model: Model) -> str:
    """Which of the paper's ways the classifier was trained in."""
    trained = model.provenance.get("train", {})
    if trained.get("unlabelled"):
        return f"uda-ss on {trained.get('unlabelled_shift') or 'given images'}"
    if trained.get("recipe", {}).get("pairing"):
        return "alp"
    # A branch that attach fitted comes with its own rate.
    return "joint" if model.rotation is not None and model.lr is None else "baseline"


def save_results(results: Mapping[str, Any], out: PathLike | None) -> dict[str, Any]:
    """Write results.json and report.html, if there is a folder. Returns the results as the file has them."""
    text = json.dumps(results, indent=1, default=plain)
    if out is not None:
        from quarterturn.report.page import write_report  # matplotlib is slow to start

        write_bytes(Path(out, "results.json"), text.encode())
        write_report(out)
    return json.loads(text)
