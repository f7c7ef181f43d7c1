"""The host's time for one kernel of a compiled graph: one of Inductor's, or one of our ops."""

from __future__ import annotations

import random
import statistics
import time
from collections.abc import Callable, Iterator

import torch

import torch_tunedops as tt
from benchmarks.results import Json
from benchmarks.runner import Options
from benchmarks.timing import synchronize

_SHORT, _LONG, _BURST = 1, 17, 10

METHOD = (
    f"the difference between graphs of {_LONG} kernels and of {_SHORT}, for each kernel; "
    f"median of bursts of {_BURST} calls in random order, each from an idle GPU"
)

_Step = Callable[[torch.Tensor, torch.Tensor], torch.Tensor]
_STEPS: dict[str, _Step] = {
    "Inductor's kernel": lambda x, w: x.t().softmax(-1).contiguous(),  # The transpose keeps two from fusing.
    "layer_norm": lambda x, w: torch.ops.tuned.layer_norm(x),
    "linear": lambda x, w: torch.ops.tuned.linear(x, w, activation="gelu", residual=x),
    "flash_attn": lambda x, w: torch.ops.tuned.flash_attn(*3 * [x.view(1, 1, *x.shape)]).view(x.shape),
}


def rows(options: Options) -> Iterator[Json]:
    long, burst, rounds = (_SHORT + 1, 1, 1) if options.smoke else (_LONG, _BURST, 41)
    side = 16 if options.smoke else 128
    args = [torch.randn(side, side, device=options.device, dtype=torch.float16) / side for _ in range(2)]
    with tt.settings(native="never", tune="off"):
        graphs = {(name, n): _compiled(step, n, args) for name, step in _STEPS.items() for n in (_SHORT, long)}
        samples: dict[tuple[str, int], list[float]] = {key: [] for key in graphs}
        for _ in range(rounds):
            for key in random.sample(list(graphs), len(graphs)):
                synchronize(options.device)
                started = time.perf_counter()
                for _ in range(burst):
                    graphs[key](*args)
                samples[key].append(1e6 * (time.perf_counter() - started) / burst)
    for name in _STEPS:
        extra = statistics.median(samples[name, long]) - statistics.median(samples[name, _SHORT])
        yield {"name": name, "contenders": {"compiled": {"us": extra / (long - _SHORT)}}}


def _compiled(step: _Step, count: int, args: list[torch.Tensor]) -> _Step:
    def chain(x: torch.Tensor, w: torch.Tensor) -> torch.Tensor:
        for _ in range(count):
            x = step(x, w)
        return x

    chain.__code__ = chain.__code__.replace()  # Dynamo would try the guards of each earlier chain first.
    # Without a GPU only the benchmark is being checked, which is not worth a C++ compile.
    compiled = torch.compile(chain, backend="tuned" if args[0].is_cuda else "eager", fullgraph=True, dynamic=False)
    for _ in range(2):
        compiled(*args)
    return compiled
