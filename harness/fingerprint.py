"""Which code made a result, so that an edited method never inherits the old one's numbers."""

import ast
from pathlib import Path

from harness.files import digest

ROOT = Path(__file__).resolve().parents[1]
OURS = {"meml", "meta_aug", "fusion_tasks", "baselines", "common", "harness", "experiments", "beyond"}


def fingerprint(script: str | Path) -> dict[str, str]:
    """A digest of `script` and of each of our files that it imports. Comments, docstrings and layout don't count."""
    digests: dict[str, str] = {}
    waiting = [Path(script).resolve()]
    while waiting:
        path = waiting.pop()
        name = path.relative_to(ROOT).as_posix() if path.is_relative_to(ROOT) else path.name
        if name in digests or not path.is_file():
            continue
        tree = ast.parse(path.read_bytes())
        modules = []
        for node in ast.walk(tree):
            if isinstance(node, ast.Import):
                modules += [alias.name for alias in node.names]
            elif isinstance(node, ast.ImportFrom):
                modules += [f"{node.module}", *(f"{node.module}.{alias.name}" for alias in node.names)]
            elif isinstance(node, ast.Module | ast.ClassDef | ast.FunctionDef) and ast.get_docstring(node):
                node.body = node.body[1:]
        digests[name] = digest(ast.unparse(tree))
        waiting += [ROOT / f"{module.replace('.', '/')}.py" for module in modules if module.split(".")[0] in OURS]
    return dict(sorted(digests.items()))
