"""A record of what the backend rewrote, and why it left the rest."""

from __future__ import annotations

import logging
import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass

from torch.fx import Node

_log = logging.getLogger("torch_tunedops")
_open: dict[int, list[Decision]] = {}


@dataclass(frozen=True)
class Decision:
    """One place in a graph that a rewrite looked at.

    Attributes:
        rewrite: its name, as `skip_rewrites` takes it.
        applied: whether the graph changed.
        reason: what the new op covers, or why there is none.
        where: the module's path in the model, or else a file and line.
    """

    rewrite: str
    applied: bool
    reason: str
    where: str

    def __str__(self) -> str:
        return f"{self.where}: {self.rewrite} {'applied' if self.applied else 'not applied'}: {self.reason}"


@contextmanager
def rewrites() -> Iterator[list[Decision]]:
    """Collect the decisions for each graph that `backend="tuned"` compiles inside the block, in any thread."""
    decisions: list[Decision] = []
    _open[id(decisions)] = decisions
    try:
        yield decisions
    finally:
        del _open[id(decisions)]


def publish(decisions: Sequence[Decision]) -> None:
    for collected in list(_open.values()):
        collected.extend(decisions)
    for decision in decisions:
        _log.debug("%s", decision)


def place_of(node: Node) -> str:
    for source, _ in reversed((node.meta.get("nn_module_stack") or {}).values()):
        # Dynamo spells a path as the expression that it guards, such as L['self']._modules['blocks'][0].ff
        names = [name for name in re.findall(r"\w+", source)[2:] if name not in ("_modules", "_orig_mod", "__dict__")]
        if names:
            return ".".join(names)
    frames = re.findall(r'File "([^"]+)", line (\d+)', node.meta.get("stack_trace") or "")
    return ":".join(frames[-1]) if frames else node.name
