"""Identify the code behind an op's kernels, so that a winner is outdated exactly when that changes.

It starts from the implementations, and follows every name that they use to its definition. Comments, docstrings,
formatting and the places of files do not count, and nor does the release of Python.
"""

from __future__ import annotations

import ast
import contextlib
import functools
import hashlib
import importlib.util
import linecache
import secrets
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from torch_tunedops._compat.triton import remembered

_PACKAGE = __name__.partition(".")[0]


class _Name(NamedTuple):
    module: str
    name: str


class _Scope(NamedTuple):
    """The statements that bind each of a module's own names, and where each of its imported names comes from."""

    definitions: dict[str, list[ast.stmt]]
    imports: dict[str, _Name]


@functools.cache
def fingerprint(*classes: type) -> str:
    """Hash these classes and all that they use, in this package and in their own.

    Where the source cannot be read, as in a notebook, a change would go unseen. So no other process gets that result.
    """
    names = [_Name(cls.__module__, cls.__qualname__.partition(".")[0]) for cls in classes]
    packages = {_PACKAGE, *(name.module.partition(".")[0] for name in names)}
    compute = functools.partial(_hash, names, packages)
    with contextlib.suppress(ImportError, OSError, SyntaxError, ValueError):
        # Reading the syntax trees would add a second to each start.
        is_covered = len(packages) == 1 and Path(__file__).is_file()
        return remembered(repr((source_digest(), names)), compute) if is_covered else compute()
    return secrets.token_hex(8)


@functools.cache
def source_digest() -> str:
    """Hash every byte of this package's source."""
    digest = hashlib.sha256()
    for path in sorted(Path(__file__).parents[1].rglob("*.py")):
        digest.update(path.read_bytes())
    return digest.hexdigest()


def _hash(names: list[_Name], packages: set[str]) -> str:
    if not all(_read(name)[0] for name in names):
        raise ValueError("a class has no source")
    pending = list(names)
    digests: dict[_Name, str] = {}
    while pending:
        name = pending.pop()
        if name not in digests and name.module.partition(".")[0] in packages:
            digests[name], used = _read(name)
            pending += used
    return hashlib.sha256("".join(sorted(digests.values())).encode()).hexdigest()[:16]


@functools.cache
def _read(name: _Name) -> tuple[str, list[_Name]]:
    """Return the digest of a definition, and the names that it may use. A name that is only passed on has no digest."""
    scope = _scope(name.module)
    if name.name not in scope.definitions:
        return "", [scope.imports[name.name]] if name.name in scope.imports else []
    words: list[object] = []
    used: list[_Name] = []

    def spell(node: ast.AST) -> None:
        """Empty fields are left out, since releases of Python add such."""
        if isinstance(node, ast.Name):
            used.append(_Name(name.module, node.id))
        elif isinstance(node, ast.Attribute) and (module := _module(node.value, scope)):
            used.append(_Name(module, node.attr))
        elif isinstance(node, ast.Import | ast.ImportFrom) or _is_docstring(node):
            return
        words.append(type(node).__name__)
        for field, value in ast.iter_fields(node):
            if value is not None and value != [] and field != "ctx":
                words.append(field)
                for item in value if isinstance(value, list) else [value]:
                    spell(item) if isinstance(item, ast.AST) else words.append(item)
        words.append(None)

    for statement in scope.definitions[name.name]:
        spell(statement)
    return hashlib.sha256(repr(words).encode()).hexdigest(), used


def _is_docstring(node: ast.AST) -> bool:
    return isinstance(node, ast.Expr) and isinstance(node.value, ast.Constant)


def _module(node: ast.expr, scope: _Scope) -> str | None:
    """Return the module that `node` would be, if it is one."""
    if isinstance(node, ast.Attribute):
        return (owner := _module(node.value, scope)) and f"{owner}.{node.attr}"
    imported = scope.imports.get(node.id) if isinstance(node, ast.Name) else None
    return imported and ".".join(filter(None, imported))


@functools.cache
def _scope(module: str) -> _Scope:
    source, package = _source(module)
    scope, tree = _Scope({}, {}), ast.parse(source)
    for node in _statements(tree.body):  # A kernel may be imported inside the function that launches it.
        if isinstance(node, ast.ImportFrom):
            origin = importlib.util.resolve_name("." * node.level + (node.module or ""), package)
            scope.imports.update({alias.asname or alias.name: _Name(origin, alias.name) for alias in node.names})
        elif isinstance(node, ast.Import):
            for alias in node.names:
                root = alias.name.partition(".")[0]
                scope.imports[alias.asname or root] = _Name(alias.name if alias.asname else root, "")
    for statement in tree.body:
        if isinstance(statement, ast.FunctionDef | ast.ClassDef):
            bound = {statement.name}
        else:
            bound = {x.id for x in ast.walk(statement) if isinstance(x, ast.Name) and isinstance(x.ctx, ast.Store)}
        for name in bound:
            scope.definitions.setdefault(name, []).append(statement)
    return scope


def _source(module: str) -> tuple[str, str | None]:
    """Return a module's source and package, but import nothing, since Gluon is slow to load.

    What is no module, such as a class, has no source here.
    """
    if loaded := sys.modules.get(module):
        return "".join(linecache.getlines(getattr(loaded, "__file__", None) or "", vars(loaded))), loaded.__package__
    package = sys.modules.get(module.rpartition(".")[0])
    spec = importlib.util.find_spec(module) if hasattr(package, "__path__") else None
    return (spec.loader.get_source(module) or "", spec.parent) if spec and spec.loader else ("", None)  # type: ignore[attr-defined]


def _statements(block: list[ast.stmt]) -> Iterator[ast.stmt]:
    for statement in block:
        yield statement
        yield from _statements([*getattr(statement, "body", ()), *getattr(statement, "orelse", ())])
