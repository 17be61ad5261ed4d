"""Which code made a result, so that an edited method never inherits the old one's numbers."""

import ast
import inspect
import sys
from pathlib import Path
from types import ModuleType
from typing import Any

from harness.files import digest

ROOT = Path(__file__).resolve().parents[1]
METHODS = {"meml", "meta_aug", "fusion_tasks", "baselines", "common", "experiments", "beyond"}


def parse(path: Path) -> ast.Module:
    """A file's code without its comments, docstrings and layout."""
    tree = ast.parse(path.read_bytes())
    for node in ast.walk(tree):
        if isinstance(node, ast.If) and ast.unparse(node.test) == "TYPE_CHECKING":
            node.body.clear()  # those imports never run
        if isinstance(node, ast.Module | ast.ClassDef | ast.FunctionDef):
            node.body = node.body[1:] if ast.get_docstring(node) else node.body
    return tree


def fingerprint(script: str | Path) -> dict[str, str]:
    """A digest of `script`, and of each of our files that it imports."""
    digests: dict[str, str] = {}
    waiting = [Path(script).resolve()]
    while waiting:
        path = waiting.pop()
        name = path.relative_to(ROOT).as_posix() if path.is_relative_to(ROOT) else path.name
        if name not in digests and path.is_file():
            tree = parse(path)
            digests[name] = digest(ast.unparse(tree))
            waiting += imported_files(tree)
    return dict(sorted(digests.items()))


def imported_files(tree: ast.Module) -> list[Path]:
    modules = []
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            modules += [alias.name for alias in node.names]
        elif isinstance(node, ast.ImportFrom):
            modules += [f"{node.module}", *(f"{node.module}.{alias.name}" for alias in node.names)]
    ours = [name for name in modules if name.split(".")[0] in {*METHODS, "harness"}]
    files = [ROOT / f"{name.replace('.', '/')}.py" for name in ours]
    return files + [ROOT / "harness/__init__.py"] * ("harness" in ours)


def code_digest(*roots: Any) -> str:
    """A digest of some functions or classes, and of all that they use in the methods' files.

    Nothing else in those files counts, so an edit elsewhere keeps what this code has cached.
    """
    found: dict[tuple[str, str], str] = {}
    definitions: dict[ModuleType, dict[str, ast.stmt]] = {}
    waiting = [(sys.modules[root.__module__], root.__name__) for root in roots]
    while waiting:
        module, name = waiting.pop()
        path = Path(inspect.getfile(module))
        if module not in definitions:
            definitions[module] = top_level(parse(path))
        statement = definitions[module].get(name)
        if statement and (path.name, name) not in found:
            found[path.name, name] = ast.unparse(statement)
            waiting += used_names(statement, module)
    return digest(sorted(found.values()))


def top_level(tree: ast.Module) -> dict[str, ast.stmt]:
    """The statement that defines each of a file's functions, classes and constants."""
    statements: dict[str, ast.stmt] = {}
    for statement in tree.body:
        if isinstance(statement, ast.FunctionDef | ast.ClassDef):
            statements[statement.name] = statement
        elif isinstance(statement, ast.Assign | ast.AnnAssign):
            for node in ast.walk(statement):
                if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store):
                    statements[node.id] = statement
    return statements


def used_names(statement: ast.stmt, module: ModuleType) -> list[tuple[ModuleType, str]]:
    """Each name in a statement, with the module that may define it."""
    names = []
    for node in ast.walk(statement):
        if isinstance(node, ast.Name):
            names.append((module, node.id))
            value = vars(module).get(node.id)
            if callable(value) and is_method_module(getattr(value, "__module__", "")):
                names.append((sys.modules[value.__module__], getattr(value, "__name__", "")))
        elif isinstance(node, ast.Attribute) and isinstance(node.value, ast.Name):
            owner = vars(module).get(node.value.id)
            if isinstance(owner, ModuleType) and is_method_module(owner.__name__):
                names.append((owner, node.attr))
    return names


def is_method_module(name: str | None) -> bool:
    return (name or "").split(".")[0] in METHODS
