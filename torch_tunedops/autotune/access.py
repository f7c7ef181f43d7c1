"""Which arguments a kernel loads from and stores to, and which decide where, as far as its source says.

Each value has *origins*. "x" is a parameter, "*x" what is loaded through it, and "?x" a comparison with it.
"+x 7:4" is what the load at line 7, column 4 got from x, as long as it has only been added to or multiplied.
"""

from __future__ import annotations

import ast
import inspect
from collections import defaultdict
from collections.abc import Collection
from dataclasses import dataclass, field
from typing import Any

from torch_tunedops.autotune import source
from torch_tunedops.autotune.arguments import BEHIND

_LOADS = {"load", "gather", "load_tensor_descriptor"}
_STORES = {"store", "scatter", "store_tensor_descriptor"}
_POINTER_KEYWORDS = {"pointer", "desc"}
# These make a pointer from a pointer, and touch no memory.
_DERIVES = {"make_block_ptr", "make_tensor_descriptor", "advance", "multiple_of", "max_contiguous", "max_constancy"}
_DERIVES |= {"where", "to", "cast", "broadcast_to", "expand_dims", "reshape", "static_assert", "len", "isinstance"}
_POSITIVE = {"log", "log2", "log10", "log1p", "sqrt", "sqrt_rn", "rsqrt", "pow"}
_METADATA = {"dtype", "type", "shape", "block_shape", "block_type", "strides"}


@dataclass
class Access:
    """Sets of origins. `BEHIND` is that of a pointer made from an integer. What cannot be followed counts for all."""

    pointers: Collection[str]
    """The parameters that the call gives tensors, or None."""
    reads: set[str] = field(default_factory=set)
    writes: set[str] = field(default_factory=set)
    loads: set[str] = field(default_factory=set)
    """Those of `reads` that are more than the target of an atomic."""
    stores: set[str] = field(default_factory=set)
    """Those of `writes` that are more than the target of an atomic."""
    guides: set[str] = field(default_factory=set)
    """What may decide an address, a mask, a branch or a loop's length."""
    added: set[tuple[str, str]] = field(default_factory=set)
    """Each pointer parameter, with a "+" origin that is added to it."""
    bounded: set[str] = field(default_factory=set)
    """What is compared with a bound other than 0 or -1."""
    names_pointer_type: bool = False
    multiplies_matrices: bool = False
    needs_positive: bool = False
    """It takes a logarithm, a root or a power."""

    @property
    def steers(self) -> set[str]:
        """The parameters whose memory is among the `guides`."""
        return {origin[1:] for origin in self.guides if origin[0] == "*"}

    @property
    def offsets(self) -> set[tuple[str, str]]:
        """Each pointer parameter, with a parameter whose entries are added to it unchecked."""
        return {(base, load[1:].rpartition(" ")[0]) for base, load in self.added if load not in self.bounded}

    def guide(self, origins: set[str]) -> None:
        self.guides |= {origin.lstrip("?") for origin in origins}

    def escape(self, origins: set[str]) -> None:
        for group in (self.reads, self.writes, self.loads, self.stores):
            group.update(origins)


def trace(function: Any, pointers: Collection[str]) -> Access:
    access = Access(pointers)
    _Flow(function, access, {}).run({name: {name} for name in inspect.signature(function).parameters})
    return access


def _loaded(origins: set[str]) -> set[str]:
    """Return the origins of a value that is loaded through a pointer with `origins`."""
    return {"*" + origin.lstrip("*?") for origin in _altered(origins)}


def _as_data(origins: set[str]) -> set[str]:
    """Return the origins of a value that depends on `origins`, but is no pointer."""
    return {origin if origin[0] in "*?" else f"?{origin}" for origin in _altered(origins)}


def _altered(origins: set[str]) -> set[str]:
    return {origin for origin in origins if origin[0] != "+"}


class _Flow:
    """Follows a function's arguments through its variables and callees, whatever the order of statements."""

    def __init__(
        self, function: Any, access: Access, calls: dict[Any, set[str]], callers: tuple[Any, ...] = ()
    ) -> None:
        self._function, self._access, self._calls, self._callers = function, access, calls, callers
        self._scope = source.scope_of(function)
        self._origins: dict[str, set[str]] = defaultdict(set)

    def run(self, arguments: dict[str, set[str]]) -> set[str]:
        """Return the origins of the function's result."""
        tree = None if self._function in self._callers else source.parse(self._function)
        if tree is None:
            everything = _altered(set().union(*arguments.values()))
            self._access.escape(everything)
            self._access.guide(everything | _loaded({*everything, BEHIND}))
            self._access.multiplies_matrices = self._access.needs_positive = True
            return everything | _loaded(everything)
        self._origins.update({name: set(origins) for name, origins in arguments.items()})
        before = None
        while before != (before := sum(map(len, self._origins.values()))):  # A loop carries values to earlier lines.
            self._of(tree)
        return self._origins["return"]

    def _of(self, node: ast.AST) -> set[str]:
        if isinstance(node, ast.Name):
            return set(self._origins[node.id])
        if isinstance(node, ast.Call):
            return self._call(node)
        origins = set().union(*map(self._of, ast.iter_child_nodes(node)))
        if isinstance(node, ast.If | ast.IfExp | ast.While):
            self._access.guide(self._of(node.test))
        elif isinstance(node, ast.Return):
            self._origins["return"] |= origins
        elif isinstance(node, ast.Assign):
            self._assign(node.targets, self._of(node.value))
        elif isinstance(node, ast.AugAssign | ast.AnnAssign | ast.NamedExpr) and node.value is not None:
            self._assign([node.target], self._of(node.value))
        elif isinstance(node, ast.For | ast.comprehension):
            self._assign([node.target], self._of(node.iter))
            self._access.guide(self._of(node.iter))
        elif isinstance(node, ast.Compare):
            signs = {"0", "-1"} & set(map(ast.unparse, [node.left, *node.comparators]))
            if isinstance(node.ops[0], ast.Lt | ast.LtE | ast.Gt | ast.GtE) and not signs:
                self._access.bounded |= origins
            return _as_data(origins)
        elif isinstance(node, ast.BinOp) and not isinstance(node.op, ast.Add | ast.Mult):
            return _altered(origins)
        elif isinstance(node, ast.Attribute) and node.attr in _METADATA:
            return set()
        return origins

    def _assign(self, targets: list[Any], origins: set[str]) -> None:
        for target in targets:
            for node in ast.walk(target):
                if isinstance(node, ast.Name):
                    self._origins[node.id] |= origins

    def _call(self, node: ast.Call) -> set[str]:
        access, receiver = self._access, self._of(node.func)
        positional = [self._of(argument) for argument in node.args]
        named = {keyword.arg or "": self._of(keyword.value) for keyword in node.keywords}
        everything = receiver.union(*positional, *named.values())
        name = getattr(node.func, "attr", getattr(node.func, "id", ""))
        if callee := source.jitted(source.resolve(node.func, self._scope)):
            parameters = list(inspect.signature(callee).parameters)
            for index, origins in enumerate(positional):  # A `*args` parameter takes all the rest.
                named.setdefault(parameters[min(index, len(parameters) - 1)], set()).update(origins)
            if "" in named or any(isinstance(argument, ast.Starred) for argument in node.args):
                named = dict.fromkeys(parameters, everything)
            call = (callee, *((parameter, frozenset(origins)) for parameter, origins in named.items()))
            if call not in self._calls:
                self._calls[call] = _Flow(callee, access, self._calls, (*self._callers, self._function)).run(named)
            return self._calls[call]
        access.multiplies_matrices |= name.startswith("dot") or "mma" in name
        access.needs_positive |= name in _POSITIVE
        if name == "pointer_type":
            access.names_pointer_type = True
            return {BEHIND}
        if name in _DERIVES:
            return everything
        if name not in _LOADS | _STORES and not name.startswith("atomic_"):
            access.escape(everything)
            if "asm" in name or name == "device_assert":
                access.guide(everything | _loaded(everything))
            elif not everything.isdisjoint([*access.pointers, BEHIND]):  # It may add any of them to the pointer.
                access.guide(everything)
                everything |= _loaded(everything)
            return _altered(everything)

        # All that a memory operation is given decides where it goes, but for the value that it stores.
        value = None if name in _LOADS else 2 if name == "store_tensor_descriptor" else 1
        others = [origins for keyword, origins in named.items() if keyword not in ("value", "val", "other")]
        access.guide(receiver.union(*(origins for index, origins in enumerate(positional) if index != value), *others))
        pointer = receiver.union(*positional[:1], *(named.get(keyword, ()) for keyword in _POINTER_KEYWORDS))
        # A cast has many spellings. What gives it away is that no argument is left for the pointer to come from.
        bases = {origin for origin in pointer if origin in access.pointers and f"*{origin}" not in pointer}
        pointer |= set() if bases else {BEHIND}
        access.added |= {(base, origin) for base in bases for origin in pointer if origin[0] == "+"}
        if name.startswith("atomic_"):
            access.reads |= everything | pointer
            access.writes |= everything | pointer
            return _loaded(everything | pointer)
        for group in (access.reads, access.loads) if name in _LOADS else (access.writes, access.stores):
            group.update(pointer)
        access.escape(everything - pointer)
        entries = {f"+{base} {node.lineno}:{node.col_offset}" for base in bases}
        return _loaded(pointer) | _as_data(everything) | entries if name in _LOADS else set()
