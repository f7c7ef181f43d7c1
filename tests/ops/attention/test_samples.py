"""The large call of a search, which the interpreter leaves out."""

import math

import pytest
import torch

from tests.ops.attention.cross_compile import ARCHES
from torch_tunedops.library.trial import _compare
from torch_tunedops.ops.attention import reference, samples
from torch_tunedops.ops.attention.arguments import AttentionArgs
from torch_tunedops.ops.attention.op import FLASH_ATTN
from torch_tunedops.ops.attention.with_lse import WITH_LSE
from torch_tunedops.tuning.contract import WrongAnswer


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


@pytest.mark.parametrize("length", [1, 1473, 1536, 3072, 4608])
def test_the_rows_include_both_ends_and_every_quarter_of_a_tile(length):
    key = torch.ones(1, 1, 2, 4)
    (expected,) = samples.some_rows(AttentionArgs(torch.ones(1, 1, length, 4), key, key))
    rows = expected.index[2]
    assert {0, length - 1} <= set(rows) and len({row % 64 // 16 for row in rows}) == min(length, 4)


def samples_of(call):
    return WITH_LSE.task_on(ARCHES["sm90"], torch.device("cpu"), *call).samples()


@pytest.mark.parametrize("value", [math.nan, math.inf, -math.inf])
@pytest.mark.parametrize("result", [0, 1])
def test_a_head_that_is_not_sampled_must_be_finite_but_for_an_empty_rows_lse(result, value):
    large, _ = samples_of(AttentionArgs(Q, K, K))
    results = reference.forward(*large.args)
    results[result][0, 1] = value
    if (result, value) == (1, -math.inf):
        _compare(results, large)
    else:
        with pytest.raises(WrongAnswer, match="finite"):
            _compare(results, large)


def test_a_right_result_passes_where_a_window_holds_only_padding():
    x, mask = meta(1, 2, 300, 16, dtype=torch.float32), meta(1, 1, 1, 300, dtype=torch.float32)
    for sample in samples_of(AttentionArgs(x, x, x, mask, left=5, right=0)):
        _compare(reference.forward(*sample.args), sample)
