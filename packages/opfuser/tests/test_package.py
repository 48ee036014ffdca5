"""Importing the package, and its README."""

import re
import subprocess
import sys
from pathlib import Path


def test_import_loads_nothing_heavy():
    script = (
        "import sys, torch; before = set(sys.modules); import opfuser; "
        "print(*{name.partition('.')[0] for name in set(sys.modules) - before})"
    )
    loaded = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=True).stdout
    assert set(loaded.split()) - sys.stdlib_module_names == {"opfuser"}


def test_readme_examples_run():
    examples = re.findall(r"```python\n(.*?)```", (Path(__file__).parents[1] / "README.md").read_text(), re.S)
    assert examples
    exec("\n".join(examples), {})
