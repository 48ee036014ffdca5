import ast
from pathlib import Path

import fusedops

STAGES = ["_torch_private", "_compiler", "_backends", "_runtime", "_jit", "_ops", "nn", "_patch", "__init__"]


def test_imports_point_one_way():
    root = Path(fusedops.__file__).parent
    for path in root.rglob("*.py"):
        parts = path.relative_to(root).with_suffix("").parts
        for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
            if isinstance(node, ast.ImportFrom) and node.level == len(parts):
                for name in [node.module] if node.module else [alias.name for alias in node.names]:
                    assert STAGES.index(name.partition(".")[0]) < STAGES.index(parts[0]), (path, name)
