"""A record of which kernel served each op call, and why."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

import torch


@dataclass(frozen=True)
class TraceRecord:
    """One op call.

    Attributes:
        op: the op's name, such as "flash_attn".
        implementation: the kernel's name, or "native" for PyTorch's own.
        config: the kernel's options.
        source: where the choice came from: "explicit", "cache", "search", "table", "donor", "default" or "fallback".
        reason: why the call went to PyTorch, for "fallback", or else why it stayed exact under `attention_precision`
            or dense under `attention_tolerance`.
        findings: of a call that chose its blocks, (batch, heads, 2): each head's density and estimated error. It is on
            the call's device, so only reading it waits for the call.
    """

    op: str
    implementation: str
    config: dict[str, Any]
    source: str
    reason: str | None = None
    findings: torch.Tensor | None = field(default=None, compare=False, repr=False)

    @property
    def density(self) -> float | None:
        """The share of the blocks that were computed."""
        return None if self.findings is None else float(self.findings[..., 0].mean())

    @property
    def error(self) -> float | None:
        """The worst head's estimated relative error."""
        return None if self.findings is None else float(self.findings[..., 1].max())


open_traces: dict[int, list[TraceRecord]] = {}
"""Empty unless someone is tracing, so that a hot path can test it and skip `record`."""


@contextmanager
def trace() -> Iterator[list[TraceRecord]]:
    """Collect a `TraceRecord` for every op call that any thread makes inside the block, eager or compiled."""
    calls: list[TraceRecord] = []
    open_traces[id(calls)] = calls
    try:
        yield calls
    finally:
        del open_traces[id(calls)]


def record(
    op: str,
    implementation: str,
    options: Iterable[tuple[str, Any]],
    source: str,
    reason: str | None = None,
    findings: torch.Tensor | None = None,
) -> None:
    """Append a call to every open trace, each with a config dict of its own."""
    config = dict(options)
    for calls in list(open_traces.values()):
        calls.append(TraceRecord(op, implementation, config.copy(), source, reason, findings))
