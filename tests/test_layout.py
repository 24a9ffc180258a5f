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
    "serve",
    "cli",
]


def test_a_folder_imports_only_from_those_before_it():
    root = Path(quarterturn.__file__).parent
    folders = {file: file.relative_to(root).parts[0] for file in root.glob("*/**/*.py")}
    assert set(folders.values()) == set(ROWS)
    for file, folder in folders.items():
        imported = set(re.findall(r"(?:from|import) quarterturn\.(\w+)", file.read_text()))
        assert not imported & set(ROWS[ROWS.index(folder) + 1 :]), file
