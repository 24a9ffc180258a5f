import re
import subprocess
import sys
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


def test_a_read_only_install_with_no_cache_folder_works():
    script = """
import numba.core.caching as caching, numpy as np, quarterturn as qt
def refuse(self): raise PermissionError
caching._CacheLocator.ensure_cache_path = refuse
assert qt.corrupt(np.full((8, 8, 3), 9, np.uint8), "motion_blur").min() == 9
"""
    subprocess.run([sys.executable, "-c", script], check=True)
