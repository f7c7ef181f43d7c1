"""The large call of a search, which the interpreter leaves out."""

import pytest
import torch

from tests.ops.attention.cross_compile import ARCHES
from torch_tunedops.ops.attention import reference, samples
from torch_tunedops.ops.attention.arguments import AttentionArgs
from torch_tunedops.ops.attention.op import FLASH_ATTN
from torch_tunedops.ops.attention.with_lse import WITH_LSE


def meta(*shape, dtype=torch.bfloat16):
    return torch.empty(shape, dtype=dtype, device="meta")


Q, K, STARTS = meta(3, 4, 70, 16), meta(3, 2, 90, 16), meta(4, dtype=torch.int32)
PLAIN = {
    "causal": (Q, K, K, None, True),
    "key mask": (Q, K, K[:, :1], meta(3, 1, 1, 90, dtype=torch.bool), False),
    "dense mask": (Q, K, K, meta(4, 70, 90), False),
}
VARIANTS = {
    "heads' numbers": AttentionArgs(Q, K, K, None, *meta(2, 4, dtype=torch.float32), left=9, right=3, softcap=9.0),
    "dropout": AttentionArgs(Q, K, K, seed=meta(1, dtype=torch.int64), dropout_p=0.1),
    "packed": AttentionArgs(
        Q[:1], K[:1], K[:1], query_starts=STARTS, key_starts=STARTS, longest_query=30, longest_key=40
    ),
}


@pytest.mark.parametrize("name", [*PLAIN, *VARIANTS])
def test_the_rows_that_are_checked_are_those_of_the_whole_result(name):
    op, args = (FLASH_ATTN, (*PLAIN[name], None, True)) if name in PLAIN else (WITH_LSE, VARIANTS[name])
    task = op.task_on(ARCHES["sm90"], torch.device("cpu"), *args)
    (large, _), (small, _) = samples.calls(task.problem, task.arch, task.device)
    whole = reference.attend(large)[0]
    assert small.query.shape[2] > large.query.shape[2] and len(task.samples()) == 2
    for exact, allowed, _, index, _ in samples.some_rows(large):
        assert (whole[index] - exact).norm() < allowed / 100 < exact.norm() / 1000
