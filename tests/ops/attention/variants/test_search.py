"""The check of a candidate, forward and backward."""

import pytest
import torch

from tests.ops.attention.variants.oracle import noise
from torch_tunedops.ops.attention.arguments import AttentionArgs
from torch_tunedops.ops.attention.with_lse import BACKWARD, WITH_LSE
from torch_tunedops.runtime.launch import Launch
from torch_tunedops.tuning.contract import WrongAnswer


def described(backward, device, **changes):
    q = noise(1, 1, 40, 32, dtype=torch.float16, device=device)
    call = AttentionArgs(q, q, q, **changes)
    out, lse = WITH_LSE.allocate(*call)
    return BACKWARD.task(out, None, out, lse, False, *call) if backward else WITH_LSE.task(*call)


@pytest.mark.parametrize("backward", [False, True])
def test_a_kernel_that_writes_nothing_fails_on_the_memory_of_one_that_was_right(backward, device, monkeypatch):
    found = described(backward, device, left=20)
    trial, config = found.trial(), found.candidates(exhaustive=False)[0]
    kept = {}

    def reusing(allocate):
        """Hand out the same memory for the same request, as a caching allocator may."""
        counts = iter(range(100))
        return lambda *args, **kwargs: kept.setdefault((allocate, next(counts)), allocate(*args, **kwargs))

    def check():
        with monkeypatch.context() as patch:
            patch.setattr(torch, "empty_strided", reusing(torch.empty_strided))
            trial.check(config)

    check()
    monkeypatch.setattr(Launch, "statement", lambda *args: "pass")
    monkeypatch.setattr(Launch, "interpret", lambda *args: None)
    with pytest.raises(WrongAnswer):
        check()


def test_a_right_backward_passes_with_dropout_over_one_key(device):
    found = described(
        True, device, left=0, right=0, dropout_p=0.1, seed=torch.zeros(1, dtype=torch.int64, device=device)
    )
    trial, configs = found.trial(), found.candidates(exhaustive=False)
    assert configs
    for config in configs:
        trial.check(config)
