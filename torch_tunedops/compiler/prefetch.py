"""Compile the kernels that a rewritten graph will need, all at once and while Inductor compiles the rest.

Nothing waits for this. A call that needs a kernel meanwhile joins its compile.
"""

from __future__ import annotations

import contextlib
import functools
import threading
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import torch
from torch.fx import GraphModule

from torch_tunedops._compat import compiler
from torch_tunedops._compat.pytorch import TorchDispatchMode, without_modes
from torch_tunedops.arch import detect
from torch_tunedops.compiler import effects, replay
from torch_tunedops.compiler.values import example
from torch_tunedops.library import registry
from torch_tunedops.library.checks import estimate, home
from torch_tunedops.library.opaque import OpaqueOp
from torch_tunedops.library.tunable import Tunable
from torch_tunedops.runtime import workers
from torch_tunedops.runtime.layout import ALIGNMENT, Layout
from torch_tunedops.runtime.program import Program
from torch_tunedops.tuning.benchmarker import usable_cpus
from torch_tunedops.tuning.calls import RecordedCall
from torch_tunedops.tuning.contract import Unsupported
from torch_tunedops.tuning.progress import logger, summarise

_MOST_WORKERS = 12
"""Each imports torch, and so takes some hundreds of megabytes."""

_Call = tuple[OpaqueOp, tuple[Any, ...], torch.device]


def start(module: GraphModule) -> None:
    submit(upcoming(module))


def submit(programs: Iterable[tuple[Program, Any]]) -> None:
    """Start to compile each program for its target, if there are cores to spare."""
    count = min(compiler.compile_processes(), usable_cpus() - 1, _MOST_WORKERS)
    if count < 2:
        return
    for program, target in programs:
        workers.allow()
        _pool(count).submit(_prepare, program, target)


def upcoming(module: GraphModule) -> Iterator[tuple[Program, Any]]:
    """Yield each program that the first run of the graph will compile, with its target, in the order of their use."""
    for op, arguments, device in dict.fromkeys(_calls(module)):
        with _skipping(op.name), without_modes():
            op, args = op.delegate(*RecordedCall(op.name, arguments).outlines(device))
            task = op.task(*args)
            if isinstance(task, Tunable) and task.arch.target is not None:
                compiler.settle_triton_cache(device)
                yield from [(task.program(config), task.arch.target) for config in op.dispatcher.upcoming(task)]


@functools.cache
def _pool(count: int) -> ThreadPoolExecutor:
    return ThreadPoolExecutor(count, "tunedops-prefetch")


def _prepare(program: Program, target: Any) -> None:
    if threading.main_thread().is_alive():  # Python empties the queue before it exits.
        with _skipping("a kernel"):
            program.prepare(target)


def _calls(module: GraphModule) -> list[_Call]:
    """A public op chooses its opaque one as it runs, so each is run again on its fake arguments."""
    recorder, states = _Recorder(), effects.states(list(module.graph.nodes), effects.State.ambient())
    for node, state in states.items():
        fake = next((example(x) for x in node.all_input_nodes if isinstance(example(x), torch.Tensor)), None)
        is_ours = node.op == "call_function" and str(node.target).startswith("tuned.")
        if is_ours and fake is not None and detect(fake.device).target is not None:
            with _skipping(node.name), replay.faking(fake, state, set()), recorder:
                replay.run(node, example)
    return recorder.calls


class _Recorder(TorchDispatchMode):
    def __init__(self) -> None:
        super().__init__()
        self.calls: list[_Call] = []
        self._ops = {op.opaque: op for op in registry.OPS}

    def __torch_dispatch__(self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None) -> Any:
        if func in self._ops:
            self.calls.append((self._ops[func], tuple(map(_concrete, args)), home(args).device))
        return func(*args, **(kwargs or {}))


def _concrete(x: Any) -> Any:
    """Take symbolic sizes as they are in the call that compiles."""
    if not isinstance(x, torch.Tensor):
        return estimate(x) if isinstance(x, torch.SymInt) else x
    shape, strides = (tuple(map(estimate, sizes)) for sizes in (x.shape, x.stride()))
    return Layout(shape, strides, x.dtype, estimate(x.storage_offset()) * x.element_size() % ALIGNMENT)


@contextlib.contextmanager
def _skipping(what: str) -> Iterator[None]:
    """The call itself will meet the same error, and deal with it."""
    try:
        yield
    except Unsupported:
        pass
    except Exception as error:
        logger.debug("did not prefetch %s: %s", what, summarise(error))
