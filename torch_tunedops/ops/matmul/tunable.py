"""A product as the tuner sees it."""

from __future__ import annotations

from collections.abc import Mapping

import torch

from torch_tunedops.library.trial import Sample
from torch_tunedops.library.tunable import Tunable
from torch_tunedops.ops.matmul import native, samples
from torch_tunedops.ops.matmul.problem import Problem, coarse, fine
from torch_tunedops.runtime.layout import dtype_name
from torch_tunedops.tuning.contract import NATIVE, Config, Key, Runner, bucket

_FEW_ROWS = 32
_DOUBT = 0.025
_LAUNCH_GAP = 1.5e-6
_SHORT = 3e-4  # Seconds. A step of such products is often limited by the host.
_HOST_SHARE, _HOST_GAIN = 0.1, 15e-6


class MatmulTunable(Tunable[Problem]):
    def key(self) -> Key:
        p = self.problem
        terms = {"bias": p.bias, "gate": p.gate, "residual": p.residual}
        return {
            "kind": "fp32" if p.dtype == torch.float32 else "default",
            "dtype": dtype_name(p.dtype),
            "tf32": p.tf32,
            "layout": f"{p.a}+{p.a},{p.b}" if p.seam else f"{p.a},{p.b}",
            "aligned": p.a.aligned and p.b.aligned and p.out_aligned,
            "descriptors": p.takes_descriptors(self.arch),
            "kernels": "+".join(self.implementations),
            "activation": p.activation or "none",
            **{name: f"{dtype_name(x.dtype)}:{x}" if x else "none" for name, x in terms.items()},
            "fused": bool(p.activation or p.gate or p.residual or p.seam),
            "saves": p.saves,
            "slices": bucket(p.slices),
            "m": coarse(p.m),
            "n": fine(p.n),
            "k": fine(p.k),
        }

    def samples(self) -> list[Sample]:
        found = []
        for sizes in samples.problems(self.problem, self.arch):
            problem, args, expected = samples.call(sizes, self.problem, self.device, self.op.name == "linear")
            found.append(Sample(self.with_problem(problem).program, args, expected))
        return found

    def baselines(self) -> Mapping[Config, Runner]:
        p, found = self.problem, {NATIVE: self.op.native}
        fusable = p.activation in native.LT_ACTIVATIONS and p.bias is not None and p.bias.aligned and not p.saves
        narrow = p.activation and p.dtype == torch.float16 and native.scales_a_tail(p.activation, p.gate is not None)
        if fusable and not narrow and self.arch.vendor == "nvidia" and self.key()["aligned"]:
            return {**found, native.LT_EPILOGUE: native.linear_with_lt_epilogue}
        return found

    def candidates(self, exhaustive: bool) -> list[Config]:
        if exhaustive:
            ours = [*self.configs(False), *self.configs(True)]
        elif "hopper" in self.implementations and self.problem.m > _FEW_ROWS:
            # Beside the Hopper kernel, the portable one wins only by splitting K.
            splitting = [config for config in self.configs(False, "portable") if config.as_dict()["splits"] != 1]
            ours = [*self.configs(False, "hopper"), *splitting[:1]]
        elif "thin" in self.implementations:
            ours = [*self.configs(False, "thin"), *self.configs(False, "portable")[:1]]
        else:
            ours = self.configs(False)
        return list(dict.fromkeys([*ours, *(config for config in self.baselines() if config != NATIVE)]))

    def refinements(self) -> list[Config]:
        """A model has dozens of keys, so where a specialised kernel serves, the quick configs have to do."""
        return self.configs(True) if list(self.implementations) == ["portable"] and self.key()["aligned"] else []

    def lead_needed(self, seconds: float) -> float:
        """A plain product is often level with cuBLAS, and a search's small lead may not hold where the call is used.

        Other sizes of the key fill the last wave differently, and in a CUDA graph cuBLAS's launch costs less.
        A short fused or 8-bit product may trail a little instead: PyTorch's way takes the host several times as long.
        """
        if not (self.key()["fused"] or self.problem.scaling):
            return _DOUBT * seconds + _LAUNCH_GAP
        return -min(_HOST_SHARE * seconds, _HOST_GAIN) if seconds < _SHORT else 0.0
