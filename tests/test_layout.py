import re
from pathlib import Path

import quarterturn

ROWS = [
    "data",
    "shifts",
    "kernels",
    "models",
    "objectives",
    "adapt",
    "train",
    "evaluate",
    "report",
    "workflows",
    "cli",
]


def test_a_folder_imports_only_from_those_before_it():
    files = list(Path(quarterturn.__file__).parent.glob("*/*.py"))
    assert {file.parent.name for file in files} == set(ROWS)
    for file in files:
        imported = set(re.findall(r"(?:from|import) quarterturn\.(\w+)", file.read_text()))
        assert not imported & set(ROWS[ROWS.index(file.parent.name) + 1 :]), file
