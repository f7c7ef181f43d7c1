from unittest import mock

import pytest
import torch

import torch_tunedops as tt
from tests.ops.attention.oracle import formula
from torch_tunedops.arch import detect
from torch_tunedops.ops.attention.op import dispatcher
from torch_tunedops.ops.attention.quantised import operands, task
from torch_tunedops.ops.attention.task import describe
from torch_tunedops.tuning.contract import Config

CONFIGS = {
    "portable_int8": dict(rows=128, keys=128, num_warps=8, num_stages=2),
    "hopper_int8": dict(stages=3),
    "hopper_fp8": dict(stages=3),
}


class Kernel:
    def __init__(self, name):
        self.name, self.least = name, 0.998 if "fp8" in name else 0.999

    def config(self, **options):
        return Config.of(self.name, **CONFIGS[self.name] | options)

    def run(self, call, **options):
        """Afterwards `exact` lists the matrices that were not rounded."""
        buffers, allocate = [], operands.allocate

        def keep(*args):
            buffers.extend(allocate(*args))
            return buffers

        with (
            mock.patch.object(operands, "allocate", keep),
            tt.settings(attention_precision="fp8"),
            dispatcher.force(self.config(**options)),
            tt.trace() as calls,
        ):
            out = call.through(torch.ops.tuned.flash_attn)
        assert [x.implementation for x in calls] == [self.name]
        subsets = (buffers[place - operands.QUERY].tolist() for place in (operands.ROUNDED, operands.EXACT))
        rounded, self.exact = (numbers[:count] for count, *numbers in subsets)
        assert sorted(rounded + self.exact) == list(range(out.shape[:-2].numel()))
        return out

    def trial(self, call):
        return task.under("fp8", describe(*call)).trial(), self.config()

    def check(self, call, exact=(), **options):
        """Each matrix must be right in direction and in size, and all but those in `exact` must have been rounded."""
        out = self.run(call, **options)
        assert self.exact == list(exact)
        cosine, size_error = self.compare(out, call)
        assert cosine >= self.least and size_error < 0.02
        return out

    def compare(self, out, call):
        """Return the worst matrix's cosine similarity to float64, and the worst error in size."""
        found, exact = out.double().flatten(2), formula(call).flatten(2)
        cosine = torch.cosine_similarity(found, exact, -1, eps=0).min()
        print(f"{self.name}: cosine similarity {cosine:.5f}")
        return cosine, (found.norm(dim=-1) / exact.norm(dim=-1) - 1).abs().max()


@pytest.fixture(params=[pytest.param(name, marks=[pytest.mark.hopper] * ("hopper" in name)) for name in CONFIGS])
def small(request, device, monkeypatch):
    if "hopper" in request.param and device != "cpu" and not detect(torch.device(device)).has_wgmma:
        pytest.skip("needs sm90")
    monkeypatch.setattr(task, "SHORTEST", 0)
    return Kernel(request.param)


@pytest.fixture
def always_rounded(monkeypatch):
    """For tests of the 8-bit kernels on scores so large that triage would keep some matrices from them."""
    monkeypatch.setattr(operands, "LARGEST_ERROR", 1e9)
    dispatcher.forget()
    yield
    dispatcher.forget()
