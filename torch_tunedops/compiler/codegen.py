"""Have Inductor's generated code call our ops through their sites."""

from __future__ import annotations

import functools
import hashlib
from collections.abc import Callable, Sequence

from torch_tunedops._compat import compiler
from torch_tunedops.library import registry
from torch_tunedops.library.sites import ENTRY, Site


def register(is_ours: Callable[[], bool]) -> None:
    """Other backends' graphs stay as they are, since the keys of their caches would not change with our code."""
    for op in registry.OPS:
        site = functools.partial(_site, is_ours, op.opaque.name().partition("::")[2])
        compiler.rename_calls(op.opaque, site, ENTRY)


def _site(is_ours: Callable[[], bool], op: str, args: Sequence[compiler.Operand]) -> str | None:
    if not is_ours():
        return None
    fixed = [x.description if x.is_fixed else x.kind for x in args]
    return Site(
        op,
        hashlib.sha256(repr(fixed).encode()).hexdigest()[:24],
        tuple(i for i, x in enumerate(args) if x.kind is not None),
        tuple(i for i, x in enumerate(args) if not x.is_fixed),
    ).expression()
