"""What a kernel's source says: its identity, and what its names stand for."""

from __future__ import annotations

import ast
import contextlib
import functools
import hashlib
import inspect
import textwrap
from collections.abc import Iterator
from typing import Any

import triton.language as tl

from torch_tunedops.autotune import closures


def layers(kernel: Any) -> list[Any]:
    """List a kernel's decorators from the outside in, and last its Python function."""
    return [kernel, *layers(kernel.fn)] if hasattr(kernel, "fn") else [kernel]


def digest(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()[:16]


def spell(value: Any) -> str:
    """Describe any value alike in every process. A function is described by its source and that of its callees."""
    if isinstance(value, tl.constexpr):
        return spell(value.value)
    if isinstance(value, tuple | list):
        return f"({', '.join(map(spell, value))})"
    if isinstance(value, functools.partial):
        return spell((value.func, value.args, sorted(value.keywords.items())))
    function = layers(value)[-1]
    if inspect.isfunction(function):
        return f"{function.__name__}@{digest(''.join(_sources(function, set())))}"
    if type(value).__repr__ is object.__repr__ or inspect.ismethod(value):  # Their reprs hold an address.
        return getattr(value, "__qualname__", type(value).__qualname__)
    return repr(value)


def _sources(function: Any, seen: set[Any]) -> Iterator[str]:
    if function in seen:
        return
    seen.add(function)
    tree = parse(function)
    if tree is None:
        yield closures.constants(function, containers=False)
        return
    yield ast.unparse(tree)
    yield from (spell(default) for default in function.__defaults__ or () if not callable(default))
    scope = scope_of(function)
    for node in ast.walk(tree):
        value = resolve(node, scope)
        if isinstance(value, tl.constexpr):
            yield spell(value)
        elif callee := jitted(value):
            yield from _sources(callee, seen)
        elif isinstance(value, type) and not value.__module__.startswith("triton."):  # An aggregate.
            for method in filter(None, map(jitted, vars(value).values())):
                yield from _sources(method, seen)


def parse(function: Any) -> ast.FunctionDef | None:
    """Return the definition without its decorators, or None for a lambda or a function that has no file."""
    with contextlib.suppress(OSError, SyntaxError):
        tree = ast.parse(textwrap.dedent(inspect.getsource(function))).body[0]
        if isinstance(tree, ast.FunctionDef) and function.__name__ != "<lambda>":
            tree.decorator_list = []
            return tree
    return None


def scope_of(function: Any) -> dict[str, Any]:
    scope = dict(function.__globals__)
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
        with contextlib.suppress(ValueError):  # Not assigned yet.
            scope[name] = cell.cell_contents
    return scope


def resolve(node: ast.AST, scope: dict[str, Any]) -> Any:
    if isinstance(node, ast.Attribute):
        owner = resolve(node.value, scope)
        return getattr(owner, node.attr, None) if inspect.ismodule(owner) else None
    return scope.get(node.id) if isinstance(node, ast.Name) else None


def jitted(value: Any) -> Any:
    """Return the Python function behind a user's `@triton.jit`, or None."""
    function = getattr(value, "fn", None) if type(value).__module__.startswith("triton.") else None
    return function if inspect.isfunction(function) and not function.__module__.startswith("triton.") else None
