"""What a kernel's source says: its identity, and which arguments it loads from and stores to."""

from __future__ import annotations

import ast
import contextlib
import functools
import hashlib
import inspect
import textwrap
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import triton.language as tl

_LOADS = {"load", "gather", "load_tensor_descriptor"}
_STORES = {"store", "scatter", "store_tensor_descriptor"}
_POINTER_KEYWORDS = {"pointer", "desc"}
# These make a pointer from a pointer, and touch no memory.
_DERIVES = {"make_block_ptr", "make_tensor_descriptor", "advance", "multiple_of", "max_contiguous", "max_constancy"}
_DERIVES |= {"where", "to", "cast", "broadcast_to", "expand_dims", "reshape", "static_assert", "len", "isinstance"}
_METADATA = {"dtype", "type", "shape", "block_shape", "block_type", "strides"}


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
    tree = _parse(function)
    if tree is None:
        yield function.__code__.co_code.hex()
        return
    yield ast.unparse(tree)
    scope = _scope(function)
    for node in ast.walk(tree):
        value = _resolve(node, scope)
        if isinstance(value, tl.constexpr):
            yield spell(value)
        elif callee := _jitted(value):
            yield from _sources(callee, seen)
        elif isinstance(value, type) and not value.__module__.startswith("triton."):  # An aggregate.
            for method in filter(None, map(_jitted, vars(value).values())):
                yield from _sources(method, seen)


def _parse(function: Any) -> ast.FunctionDef | None:
    """Return the definition without its decorators, or None for a lambda or a function that has no file."""
    with contextlib.suppress(OSError, SyntaxError):
        tree = ast.parse(textwrap.dedent(inspect.getsource(function))).body[0]
        if isinstance(tree, ast.FunctionDef) and function.__name__ != "<lambda>":
            tree.decorator_list = []
            return tree
    return None


def _scope(function: Any) -> dict[str, Any]:
    scope = dict(function.__globals__)
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
        with contextlib.suppress(ValueError):  # Not assigned yet.
            scope[name] = cell.cell_contents
    return scope


def _resolve(node: ast.AST, scope: dict[str, Any]) -> Any:
    if isinstance(node, ast.Attribute):
        owner = _resolve(node.value, scope)
        return getattr(owner, node.attr, None) if inspect.ismodule(owner) else None
    return scope.get(node.id) if isinstance(node, ast.Name) else None


def _jitted(value: Any) -> Any:
    """Return the Python function behind a user's `@triton.jit`, or None."""
    function = getattr(value, "fn", None) if type(value).__module__.startswith("triton.") else None
    return function if inspect.isfunction(function) and not function.__module__.startswith("triton.") else None


@dataclass(frozen=True)
class Access:
    """The parameters that a kernel may read and may write through. What cannot be followed counts as both."""

    reads: frozenset[str]
    writes: frozenset[str]
    multiplies_matrices: bool
    updates_unseen_memory: bool
    """It both reads and writes through a pointer that it made from an integer."""


def access(function: Any, callers: tuple[Any, ...] = ()) -> Access:
    names = frozenset(inspect.signature(function).parameters)
    tree = None if function in callers else _parse(function)
    if tree is None:
        return Access(names, names, True, False)
    flow = _Flow(function, names, callers)
    before = None
    while before != (before := flow.size()):  # A loop can carry a pointer back to an earlier line.
        flow.origins_of(tree)
    unseen = flow.updates_unseen_memory or bool((flow.reads & flow.writes) - names)
    return Access(names & flow.reads, names & flow.writes, flow.multiplies_matrices, unseen)


class _Flow:
    """Follows each parameter through the variables that are derived from it, whatever the order of statements."""

    def __init__(self, function: Any, names: frozenset[str], callers: tuple[Any, ...]) -> None:
        self._scope = _scope(function)
        self._callers = (*callers, function)
        self._origins: dict[str, set[str]] = defaultdict(set, {name: {name} for name in names})
        self._callees: dict[Any, Access] = {}
        self.reads: set[str] = set()
        self.writes: set[str] = set()
        self.multiplies_matrices = self.updates_unseen_memory = False

    def size(self) -> int:
        return sum(map(len, self._origins.values()))

    def origins_of(self, node: ast.AST) -> set[str]:
        if isinstance(node, ast.Name):
            return set(self._origins[node.id])
        if isinstance(node, ast.Call):
            return self._call(node)
        origins = set().union(*map(self.origins_of, ast.iter_child_nodes(node)))
        if isinstance(node, ast.Assign):
            self._assign(node.targets, self.origins_of(node.value))
        elif isinstance(node, ast.AugAssign | ast.AnnAssign | ast.NamedExpr) and node.value is not None:
            self._assign([node.target], self.origins_of(node.value))
        elif isinstance(node, ast.For | ast.comprehension):
            self._assign([node.target], self.origins_of(node.iter))
        elif isinstance(node, ast.Compare) or (isinstance(node, ast.Attribute) and node.attr in _METADATA):
            return set()
        return origins

    def _assign(self, targets: list[Any], origins: set[str]) -> None:
        for target in targets:
            for node in ast.walk(target):
                if isinstance(node, ast.Name):
                    self._origins[node.id] |= origins

    def _call(self, node: ast.Call) -> set[str]:
        receiver = self.origins_of(node.func)
        positional = [self.origins_of(argument) for argument in node.args]
        named = {keyword.arg or "": self.origins_of(keyword.value) for keyword in node.keywords}
        everything = receiver.union(*positional, *named.values())
        name = getattr(node.func, "attr", getattr(node.func, "id", ""))
        callee = _jitted(_resolve(node.func, self._scope))
        if callee and not any(isinstance(argument, ast.Starred) for argument in node.args):
            if callee not in self._callees:
                self._callees[callee] = access(callee, self._callers)
            inner = self._callees[callee]
            self.multiplies_matrices |= inner.multiplies_matrices
            self.updates_unseen_memory |= inner.updates_unseen_memory
            parameters = list(inspect.signature(callee).parameters)
            for index, origins in enumerate(positional):  # A `*args` parameter takes all the rest.
                named.setdefault(parameters[min(index, len(parameters) - 1)], set()).update(origins)
            for parameter, origins in named.items():
                self.reads |= origins if parameter in inner.reads else set()
                self.writes |= origins if parameter in inner.writes else set()
            return everything
        self.multiplies_matrices |= name.startswith("dot") or "mma" in name
        if name == "pointer_type":  # What is cast to it has an origin of its own, which no parameter is named like.
            return {f"{node.lineno}:{node.col_offset}"}
        if name in _DERIVES:
            return everything
        if not callee and name in _LOADS | _STORES:
            pointer = receiver.union(*positional[:1], *(named.get(keyword, ()) for keyword in _POINTER_KEYWORDS))
            (self.reads if name in _LOADS else self.writes).update(pointer)
            self._escape(everything - pointer)
            return set()
        self._escape(everything)
        return set() if name.startswith("atomic_") else everything

    def _escape(self, origins: set[str]) -> None:
        self.reads |= origins
        self.writes |= origins
