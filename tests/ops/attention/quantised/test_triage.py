"""Inputs that 8 bits cannot hold. Their matrices get the exact result, and the others are still rounded."""

import math

import pytest
import torch

import torch_tunedops as tt
from tests.ops.attention.oracle import assert_right, formula, holes, noise, random_call, same_bits
from torch_tunedops.ops.attention.op import FLASH_ATTN, dispatcher
from torch_tunedops.ops.attention.quantised import operands
from torch_tunedops.runtime.program import Program

pytestmark = pytest.mark.filterwarnings("ignore:All-NaN slice")  # The interpreter's maximum of such a row.


def offset(x, size, rows=slice(None), seed=8):
    x[..., rows, :] += size * noise(x.shape[-1], dtype=x.dtype, seed=seed)


def outliers(call, size):
    call.q[..., 3:5] *= size
    call.k[..., 3:5] *= size


KINDS = {
    "the first keys lack the offset": lambda c, size: offset(c.k, size, slice(32, None)),
    "the last two keys lack it": lambda c, size: offset(c.k, size, slice(-2)),
    "scattered keys lack it": lambda c, size: offset(c.k, size, noise(c.k.shape[-2], seed=9) < 2),
    "three groups of keys": lambda c, size: [offset(c.k, size, slice(i, None, 3), seed=8 + i) for i in range(3)],
    "a number added to the queries": lambda c, size: c.q.add_(size),
    "an offset in the queries": lambda c, size: offset(c.q, size),
    "a few queries lack it": lambda c, size: offset(c.q, size, slice(5, None)),
    "one query has it": lambda c, size: offset(c.q, size, slice(2, 3)),
    "outliers in the same channels": outliers,
}


@pytest.mark.parametrize("kind", KINDS)
def test_offsets_and_outliers_of_any_size(small, kind):
    """Each head has one size, from harmless to far too large."""
    sizes = [1, 5, 30]
    call = random_call(40, 256, lead=(1, len(sizes)))
    for head, size in enumerate(sizes):
        KINDS[kind](call.map(lambda x, head=head: x[0, head]), size)
    assert small.compare(small.run(call), call)[0] > 0.995
    assert 0 not in small.exact and 2 in small.exact


def test_grouped_heads_in_a_batch_share_their_keys_fate(small):
    call = random_call(70, 150, lead=(2, 2), dtype=torch.bfloat16, dim=128, gqa=True, mask=holes(2, 1, 1, 150))
    call = call._replace(k=call.k[:, :1], v=call.v[:, :1])
    offset(call.k[1], 50, slice(20, None))
    call.q[0, 1] += 30
    out = small.check(call, exact=[1, 2, 3])
    assert_right(
        out[0, 1], call._replace(q=call.q[0, 1], k=call.k[0, 0], v=call.v[0, 0], mask=call.mask[0, 0], gqa=False)
    )


def test_a_sink_without_a_value(small):
    """The output is then proportional to the faint keys' weight, so it shows the whole error of the sink's score."""
    call = random_call(40, 256, lead=(1, 3))
    call.q[..., 0], call.k[..., 0] = 4, 0
    call.k[..., 0, :] = call.v[..., 0, :] = 0
    call.k[0, :, 0, 0] = call.k.new_tensor([2, 6, 11]) * 64**0.5 / 4
    assert small.compare(small.run(call), call)[0] > 0.995
    assert 2 in small.exact and (0 in small.exact) == ("fp8" in small.name)


@pytest.mark.parametrize("height", [9, 12])
def test_faint_keys_that_fp8_would_drop(small, height):
    """The sink's value is zero in one head, and just large enough for fp8 in the other."""
    call = random_call(40, 256, lead=(1, 2), dtype=torch.bfloat16, dim=128, mask=noise(1, 256, dtype=torch.bfloat16))
    call.mask[0, 0] = height
    call.v[:, 0, 0] = 0
    call.v[:, 1, 0] /= 30
    assert small.compare(small.run(call), call)[0] > 0.995
    assert small.exact == [0] * ("fp8" in small.name)


@pytest.mark.parametrize("value", [math.inf, -math.inf, math.nan])
def test_what_is_not_finite_reaches_only_the_outputs_that_it_must(small, value):
    call = random_call(40, 150, lead=(1, 4))
    call.q[0, 0, 7, 5] = call.k[0, 1, 7, 5] = call.v[0, 2, 7, 5] = value
    out, expected = small.run(call).double(), formula(call)
    finite = expected.isfinite()
    assert torch.equal(out.isfinite(), finite) and 3 not in small.exact
    torch.testing.assert_close(out[0, 2, :, 5], expected[0, 2, :, 5], equal_nan=True)
    assert torch.cosine_similarity(out[finite], expected[finite], 0) > small.least


def test_many_matrices_with_many_reports_each(device):
    call = random_call(1, 1).map(lambda x: x.expand(2, 70, 20 * 8 * operands.BLOCK, 64))
    task = FLASH_ATTN.task(*call._replace(k=call.k[:, ::2], v=call.v[:, ::2], gqa=True))
    triage = operands._preparation(task.problem, task.arch, True, task.problem.scale, (128, 128))[1]
    assert triage.arguments["runs"].value == (140 * 20, 70 * 20)
    reports = torch.zeros(140 + 70 + 70, 20, 2, device=device)
    reports[:210] = 0.1
    reports[3, 19, 0] = reports[139, 0, 1] = reports[140 + 32, 17, 0] = reports[140 + 33, 1, 1] = 10
    reports[210 + 50, 16, 0] = 1
    rounded, exact = torch.full((2, 144), -1, dtype=torch.int32, device=device)
    program = Program(["reports", "rounded", "exact"], {}, [triage], results=list)
    program.bind(task.arch.target, task.device)(reports, rounded, exact)
    expected = [3, 64, 65, 66, 67, 100, 101, 139]
    assert exact.tolist() == [8, *expected, *[-1] * 135]
    assert rounded.tolist() == [132, *(i for i in range(140) if i not in expected), *[-1] * 11]


@pytest.mark.gpu
def test_each_replay_of_a_graph_judges_its_own_inputs(small):
    call = random_call(3000, 2100, lead=(2, 7), dtype=torch.bfloat16, dim=128)
    small.check(call)
    graph = torch.cuda.CUDAGraph()
    with tt.settings(attention_precision="fp8"), dispatcher.force(small.config()), torch.cuda.graph(graph):
        out = call.through(torch.ops.tuned.flash_attn)
    for exact in ([], [9], list(range(14))):
        call.q.view(14, -1)[exact] += 30
        graph.replay()
        assert same_bits(out, small.check(call, exact))
