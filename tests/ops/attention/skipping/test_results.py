"""Calls that skip blocks: what they choose, and that they compute what they chose."""

import json
import math
from dataclasses import replace

import pytest
import torch
import torch.nn.functional as F

import torch_tunedops as tt
from tests.integrations.test_transformers_pretrained import why_unavailable
from tests.ops.attention.oracle import DEVICE, Call, assert_right, formula, noise, random_call, same_bits
from tests.ops.attention.quantised import captures
from tests.ops.attention.quantised.conftest import small  # noqa: F401
from tests.subprocesses import run_compiling
from torch_tunedops.ops.attention.op import FLASH_ATTN
from torch_tunedops.ops.attention.skipping import order_kernel, programs
from torch_tunedops.ops.attention.skipping.op import KEPT_BLOCKS
from torch_tunedops.tuning.benchmarker import HARMLESS_SPILL

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning:triton.runtime.interpreter", "ignore:All-NaN slice")

flash_attn, BLOCK = torch.ops.tuned.flash_attn, programs.BLOCK


def clustered(length, lead=(1, 1), dim=64, dtype=torch.float16):
    """Tokens of four kinds, in no order, which attend mostly to their own kind. Memory is (B, S, H, D)."""
    batch, heads = lead
    kinds = noise(length, seed=3).argsort() % 4
    centres = noise(batch, 4, heads, dim, seed=4).float()[:, kinds] * 2 / dim**0.25
    q, k, v = (centres + size * noise(*centres.shape, seed=seed) for seed, size in enumerate((0.3, 0.3, 1)))
    return Call(*(x.to(dtype).transpose(1, 2) for x in (q, k + 3, v)))


def attend(call, tolerance, function=flash_attn):
    with tt.settings(attention_tolerance=tolerance), tt.trace() as calls:
        out = call.through(function)
    assert [x.op for x in calls] == [KEPT_BLOCKS.name, "flash_attn"] and calls[0].implementation != "native"
    return out, calls[1]


def choose(call, tolerance):
    """Return all the buffers of the choice."""
    task, buffers = FLASH_ATTN.task(*call), {}
    program = replace(programs.choice(task.problem, task.arch, tolerance), initialise=buffers.update)
    program.bind(task.arch.target, task.device)(*call[:3])
    return buffers


def errors(out, exact):
    return (out.double() - exact).norm(dim=(2, 3)) / exact.norm(dim=(2, 3))


def with_stand_ins(q, k, v, kept):
    """For each block of rows, put means in the place of the keys and values that it skips."""
    q, k, v = (x.double() for x in (q, k, v))
    means = [torch.cat([block.mean(0).expand_as(block) for block in x.split(BLOCK)]) for x in (k, v)]
    keeps = kept.repeat_interleave(BLOCK, 1)[:, : len(k), None]
    pairs = zip(q.split(BLOCK), keeps, strict=True)
    return torch.cat([F.scaled_dot_product_attention(x, k.where(m, means[0]), v.where(m, means[1])) for x, m in pairs])


@pytest.mark.parametrize(("lead", "dim", "dtype"), [((1, 1), 64, torch.float16), ((2, 2), 72, torch.bfloat16)], ids=str)
def test_the_result_is_that_of_the_blocks_chosen_and_within_the_tolerance(lead, dim, dtype):
    call = clustered(500, lead, dim, dtype)
    (out, record), chosen = attend(call, 0.05), choose(call, 0.05)
    assert out.transpose(1, 2).is_contiguous() and record.implementation == "skipping"
    assert record.density == pytest.approx(float(chosen["kept"].float().mean())) and record.density < 0.8
    found = errors(out, formula(call))
    assert found.max() < 0.05 and record.error == pytest.approx(float(found.max()), rel=0.3, abs=0.003)
    for matrix, origins in enumerate(chosen["origins"]):
        at = divmod(matrix, lead[1])
        q, k, v = (x[at] for x in chosen["tokens"])
        pairs = [torch.cat(x, 1).unique(dim=0) for x in ([k, v], [call.k[at], call.v[at]])]
        assert torch.equal(q, call.q[at][origins]) and origins.unique().numel() == 500 and torch.equal(*pairs)
        wanted = with_stand_ins(q, k, v, chosen["kept"][at])
        assert (out[at][origins] - wanted).norm() < torch.finfo(dtype).eps * wanted.norm()


def test_a_tighter_tolerance_keeps_more_blocks_and_a_huge_one_none():
    call = clustered(400)
    tight, loose = (choose(call, tolerance)["kept"] for tolerance in (1e-9, 0.1))
    assert tight.all() and 0 < loose.sum() < tight.sum()
    out, record = attend(call._replace(k=call.k / 50), 1e300)
    assert record.density == 0 and errors(out, formula(call._replace(k=call.k / 50))) < 0.05


def test_the_samples_stand_for_all_rows_and_include_the_unusual_ones():
    call = clustered(900)
    call.q[0, 0, [7, 400, 801]] = 3 * noise(3, 64, seed=5)
    chosen = choose(call, 0.05)
    shares = chosen["shares"][0]
    drawn = chosen["origins"][0, chosen["samples"][0]][shares > 0].tolist()
    assert {7, 400, 801} <= set(drawn) and len(set(drawn)) == len(drawn) > programs.SAMPLES // 3
    assert float(shares.sum()) == pytest.approx(1, abs=0.05)


def test_noise_is_not_sorted_and_keeps_every_block():
    call = random_call(300, 300, lead=(1, 1))
    out, record = attend(call, 0.05)
    assert (record.density, record.error) == (1, 0)
    assert choose(call, 0.05)["modes"] == order_kernel.DENSE.value
    assert_right(out, call)


def test_tokens_that_are_like_their_neighbours_alone_keep_their_order():
    """Under RoPE a head may attend to a few neighbours, which no centre is near."""
    angles = torch.arange(1200, device=DEVICE)[:, None] * noise(32) / 4
    x = torch.cat([angles.cos(), angles.sin()], 1)[None, None].half()
    call = Call(x * 4, x, noise(1, 1, 1200, 64, seed=1))
    chosen = choose(call, 0.05)
    assert chosen["modes"] == order_kernel.IN_ORDER.value and torch.equal(chosen["tokens"][1], x)
    assert chosen["kept"][0, 0].diagonal().all() and chosen["kept"].float().mean() < 0.6


@pytest.mark.parametrize("value", [math.inf, math.nan])
def test_what_is_not_finite_reaches_only_the_outputs_that_it_must(value):
    call = clustered(300, (1, 3))
    call.q[0, 0, 8, 5] = call.k[0, 1, 8, 5] = call.v[0, 2, 8, 5] = value
    out, exact = attend(call, 0.05)[0], formula(call)
    assert torch.equal(out.isfinite(), exact.isfinite())
    assert not (errors(out.nan_to_num(0, 0, 0), exact.nan_to_num(0, 0, 0)) > 0.05).any()


def test_values_whose_squared_errors_underflow_keep_every_block():
    call = clustered(400, dtype=torch.bfloat16)
    call.v.mul_(1e-22)
    out, record = attend(call, 0.05)
    assert record.density == 1 and errors(out, formula(call)) < 0.05


def test_the_8_bit_kernels_give_the_log_sum_exp(small):  # noqa: F811
    call = random_call(150, 200, lead=(1, 2))
    call.k.add_(2)  # Rounding takes the keys' mean off.
    call.q[0, 1] += 30  # This head stays exact.
    kept = torch.tensor([[True, True], [False, False]], device=DEVICE)[None, None]
    with tt.settings(attention_precision="fp8"), KEPT_BLOCKS.dispatcher.force(small.config()):
        lse = KEPT_BLOCKS.run(*call[:3], kept, BLOCK, None)[1]
    exact = (call.q.double() @ call.k.double().mT / 8).logsumexp(-1)
    assert (lse - exact)[..., :BLOCK].abs().max() < 0.03 and lse[..., BLOCK:].isneginf().all()


def test_it_combines_with_8_bits(small):  # noqa: F811
    call = clustered(500)
    with tt.settings(attention_precision="fp8"), KEPT_BLOCKS.dispatcher.force(small.config()), tt.trace() as calls:
        out, record = attend(call, 0.05)
    assert calls[0].implementation == small.name and record.density < 0.8 and errors(out, formula(call)) < 0.05


@pytest.mark.gpu
def test_each_replay_of_a_graph_chooses_its_own_blocks():
    call = clustered(9000, (2, 3), 128, torch.bfloat16)
    attend(call, 0.05)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        out, record = attend(call, 0.05)
    for is_noise in (False, True):
        if is_noise:
            for x in call[:3]:
                x.normal_()
        graph.replay()
        assert (record.density == 1) == is_noise and same_bits(out, attend(call, 0.05)[0])
        assert errors(out, formula(call)).max() < 0.05


@pytest.mark.gpu
def test_a_trained_models_heads_are_within_the_tolerance():
    if reason := why_unavailable(captures.DINOV2):
        pytest.skip(reason)
    found, densities = [], []
    for call in captures.captured(captures.DINOV2, side=1288):
        out, record = attend(call.map(torch.Tensor.bfloat16), 0.05)
        found.append(errors(out, formula(call.map(torch.Tensor.bfloat16))))
        densities.append(record.density)
    assert (torch.cat(found) > 0.05).sum() <= 1 and torch.cat(found).max() < 0.1 and sum(densities) < len(densities) / 2


@pytest.mark.parametrize("arch", ["sm90", "sm89", "gfx942"])
def test_the_kernels_compile_and_fit(arch):
    for needs in json.loads(run_compiling("tests.ops.attention.skipping.cross_compile", arch)):
        assert needs["fits"] and (needs["spilled"] <= HARMLESS_SPILL or arch != "sm90")


def test_a_search_accepts_the_8_bit_kernels(small, device):  # noqa: F811
    call = clustered(1100, dim=128, dtype=torch.bfloat16)
    with tt.settings(attention_precision="fp8"):
        task = KEPT_BLOCKS.task(*call[:3], call.q.new_ones(1, 1, 9, 9, dtype=torch.bool), BLOCK, 0.09)
        task.trial().check(small.config())
