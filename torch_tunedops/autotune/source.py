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

from torch_tunedops.autotune import closures

_LOADS = {"load", "gather", "load_tensor_descriptor"}
_STORES = {"store", "scatter", "store_tensor_descriptor"}
_POINTER_KEYWORDS = {"pointer", "desc"}
# These make a pointer from a pointer, and touch no memory.
_DERIVES = {"make_block_ptr", "make_tensor_descriptor", "advance", "multiple_of", "max_contiguous", "max_constancy"}
_DERIVES |= {"where", "to", "cast", "broadcast_to", "expand_dims", "reshape", "static_assert", "len", "isinstance"}
_POSITIVE = {"log", "log2", "log10", "log1p", "sqrt", "sqrt_rn", "rsqrt", "pow"}
_CAST = "<cast>"  # The origin of a pointer that was made from an integer.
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
        yield closures.constants(function, containers=False)
        return
    yield ast.unparse(tree)
    yield from (spell(default) for default in function.__defaults__ or () if not callable(default))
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
    stores_by_address: bool
    """It writes through a pointer that it made from an integer."""
    loads: frozenset[str]
    """Those of `reads` that are more than the target of an atomic."""
    stores: frozenset[str]
    """Those of `writes` that are more than the target of an atomic."""
    steers: frozenset[str]
    """The parameters whose memory may decide an address, a mask, a branch or a loop's length."""
    guides: frozenset[str]
    """The parameters whose own value may."""
    steered_from_afar: bool
    """Memory behind a pointer that it made from an integer may."""
    casts: bool
    """It makes a pointer from an integer."""
    needs_positive: bool
    """It takes a logarithm, a root or a power."""


def access(function: Any, callers: tuple[Any, ...] = ()) -> Access:
    names = frozenset(inspect.signature(function).parameters)
    tree = None if function in callers else _parse(function)
    if tree is None:
        return Access(names, names, True, False, names, names, names, names, True, False, True)
    flow = _Flow(function, names, callers)
    before = None
    while before != (before := flow.size()):  # A loop can carry a pointer back to an earlier line.
        flow.origins_of(tree)
    return Access(
        reads=names & flow.reads,
        writes=names & flow.writes,
        multiplies_matrices=flow.multiplies_matrices,
        stores_by_address=_CAST in flow.writes,
        loads=names & flow.loads,
        stores=names & flow.stores,
        steers=frozenset(name for name in names if f"*{name}" in flow.guides),
        guides=names & flow.guides,
        steered_from_afar=f"*{_CAST}" in flow.guides,
        casts=flow.casts,
        needs_positive=flow.needs_positive,
    )


def _loaded(origins: set[str]) -> set[str]:
    """Return the origins of a value that is loaded through a pointer with `origins`."""
    return {"*" + origin.lstrip("*?") for origin in origins}


def _as_data(origins: set[str]) -> set[str]:
    """Return the origins of a value that depends on `origins`, but is no pointer."""
    return {origin if origin[0] in "*?" else f"?{origin}" for origin in origins}


class _Flow:
    """Follows each parameter through the variables that are derived from it, whatever the order of statements.

    The origin "x" stands for a parameter, "*x" for what is loaded through it, and "?x" for a comparison with it.
    """

    def __init__(self, function: Any, names: frozenset[str], callers: tuple[Any, ...]) -> None:
        self._scope = _scope(function)
        self._callers = (*callers, function)
        self._origins: dict[str, set[str]] = defaultdict(set, {name: {name} for name in names})
        self._callees: dict[Any, Access] = {}
        self.reads: set[str] = set()
        self.writes: set[str] = set()
        self.loads: set[str] = set()
        self.stores: set[str] = set()
        self.guides: set[str] = set()
        self.multiplies_matrices = self.needs_positive = self.casts = False

    def size(self) -> int:
        return sum(map(len, self._origins.values()))

    def origins_of(self, node: ast.AST) -> set[str]:
        if isinstance(node, ast.Name):
            return set(self._origins[node.id])
        if isinstance(node, ast.Call):
            return self._call(node)
        origins = set().union(*map(self.origins_of, ast.iter_child_nodes(node)))
        if isinstance(node, ast.If | ast.While):
            self._guide(self.origins_of(node.test))
        elif isinstance(node, ast.Assign):
            self._assign(node.targets, self.origins_of(node.value))
        elif isinstance(node, ast.AugAssign | ast.AnnAssign | ast.NamedExpr) and node.value is not None:
            self._assign([node.target], self.origins_of(node.value))
        elif isinstance(node, ast.For | ast.comprehension):
            self._assign([node.target], self.origins_of(node.iter))
            self._guide(self.origins_of(node.iter))
        elif isinstance(node, ast.Compare):
            return _as_data(origins)
        elif isinstance(node, ast.Attribute) and node.attr in _METADATA:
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
            self.needs_positive |= inner.needs_positive
            self.casts |= inner.casts
            self.writes |= {_CAST} if inner.stores_by_address else set()
            self.guides |= {f"*{_CAST}"} if inner.steered_from_afar else set()
            parameters = list(inspect.signature(callee).parameters)
            for index, origins in enumerate(positional):  # A `*args` parameter takes all the rest.
                named.setdefault(parameters[min(index, len(parameters) - 1)], set()).update(origins)
            for parameter, origins in named.items():
                self.reads |= origins if parameter in inner.reads else set()
                self.writes |= origins if parameter in inner.writes else set()
                self.loads |= origins if parameter in inner.loads else set()
                self.stores |= origins if parameter in inner.stores else set()
                self._guide(origins if parameter in inner.guides else set())
                self._guide(_loaded(origins) if parameter in inner.steers else set())
                everything |= _loaded(origins) if parameter in inner.reads else set()
            return everything | ({_CAST} if inner.casts else set())
        self.multiplies_matrices |= name.startswith("dot") or "mma" in name
        self.needs_positive |= name in _POSITIVE
        if name == "pointer_type":
            self.casts = True
            return {_CAST}
        if name in _DERIVES:
            return everything
        if not callee and name in _LOADS | _STORES:
            pointer = receiver.union(*positional[:1], *(named.get(keyword, ()) for keyword in _POINTER_KEYWORDS))
            for group in (self.reads, self.loads) if name in _LOADS else (self.writes, self.stores):
                group.update(pointer)
            self._escape(everything - pointer)
            self._guide(self._placing(node, receiver, positional, named))
            return _loaded(pointer) | _as_data(everything) if name in _LOADS else set()
        if name.startswith("atomic_"):
            self.reads |= everything
            self.writes |= everything
            self._guide(self._placing(node, receiver, positional, named))
            return _loaded(everything)
        self._escape(everything)
        if "asm" in name or name == "device_assert":
            self._guide(everything | _loaded(everything))
        return everything

    def _placing(
        self, node: ast.Call, receiver: set[str], positional: list[set[str]], named: dict[str, set[str]]
    ) -> set[str]:
        """Return the origins of all that a memory operation is given, but for the value that it stores."""
        name = getattr(node.func, "attr", getattr(node.func, "id", ""))
        value = None if name in _LOADS else 2 if name == "store_tensor_descriptor" else 1
        others = [origins for keyword, origins in named.items() if keyword not in ("value", "val", "other")]
        return receiver.union(*(origins for index, origins in enumerate(positional) if index != value), *others)

    def _guide(self, origins: set[str]) -> None:
        self.guides |= {origin.lstrip("?") for origin in origins}

    def _escape(self, origins: set[str]) -> None:
        for group in (self.reads, self.writes, self.loads, self.stores):
            group.update(origins)
