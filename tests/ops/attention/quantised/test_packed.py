"""Packed sequences in 8 bits. Each must get what it would get alone."""

import contextlib
import itertools
import json
from dataclasses import replace
from unittest import mock

import pytest
import torch

import torch_tunedops as tt
from tests.ops.attention.variants.oracle import formula, packed
from tests.subprocesses import run_compiling
from torch_tunedops.ops.attention.flash_attn_api import packed_call
from torch_tunedops.ops.attention.op import dispatcher
from torch_tunedops.ops.attention.quantised import operands
from torch_tunedops.ops.attention.rounding import PACKED
from torch_tunedops.tuning.benchmarker import HARMLESS_SPILL


@contextlib.contextmanager
def forced(small, **options):
    """Yields the buffers of the latest call."""
    buffers, program = {}, operands.program

    def kept(*args):
        made = program(*args)
        return replace(
            made, initialise=lambda found: (buffers.update(found), made.initialise and made.initialise(found))
        )

    PACKED.dispatcher.forget()
    with (
        mock.patch.object(operands, "program", kept),
        tt.settings(attention_precision="fp8"),
        PACKED.dispatcher.force(small.config(**options)),
        dispatcher.force(small.config(**options)),
        tt.trace() as calls,
    ):
        yield buffers
    assert {x.implementation for x in calls} == {small.name}


def sequences(call):
    offsets = (itertools.pairwise(call[f"cu_seqlens_{name}"].tolist()) for name in "qk")
    return [(slice(*rows), slice(*keys)) for rows, keys in zip(*offsets, strict=True)]


def alone(call, rows, keys):
    return tt.flash_attn_func(call["q"][None, rows], call["k"][None, keys], call["v"][None, keys])[0]


def test_each_sequence_gets_the_bits_of_a_dense_call(small, device):
    call = packed(device, [130, 0, 5, 9, 70, 0], [60, 7, 0, 257, 128, 0], dims=(64, 64), heads=(2, 1))
    with forced(small) as buffers:
        out = tt.flash_attn_varlen_func(**call)
        assert (buffers["rounded"][0], buffers["exact"][0]) == (2 * 4, 0)
        for rows, keys in (sequences(call)[i] for i in (0, 3, 4)):
            assert torch.equal(out[rows], alone(call, rows, keys))
    assert not out[130:135].any()
    assert torch.cosine_similarity(out.flatten(), formula(**call)[0].flatten(), 0) > small.least


@pytest.mark.filterwarnings("ignore:All-NaN slice")  # The interpreter's maximum of such a row.
def test_a_head_that_stays_exact_takes_no_other_with_it(small, device):
    call = packed(device, [20, 140, 9], [130, 40, 50], dims=(128, 128), dtype=torch.bfloat16)
    call["cu_seqlens_q"][0], call["cu_seqlens_k"][-1] = 3, 215  # Some tokens belong to no sequence.
    with forced(small) as buffers:
        before = tt.flash_attn_varlen_func(**call)
        call["q"][20:160, 1] += 30
        call["q"][:3] = call["k"][215:] = call["v"][215:] = call["k"][170, 0] = call["v"][170, 0] = torch.nan
        out = tt.flash_attn_varlen_func(**call)
    assert buffers["rounded"][0] == 2 + 2 + 1 and buffers["exact"][0] > 0
    same = torch.ones(169, 2, dtype=torch.bool, device=device)
    same[20:160, 1] = same[160:, 0] = False
    assert torch.equal(out[same], before[same]) and not out[:3].any() and out[160:, 0].isnan().all()
    exact = formula(call["q"][None, 20:160].double(), *(call[name][None, 130:170].double() for name in "kv"))[0]
    assert (out[20:160, 1] - exact[0, :, 1]).norm() < 0.004 * exact[0, :, 1].norm()


@pytest.mark.parametrize("offsets", [[0, 140, 0, 140], [90, -5, 2**31 - 1, 20]], ids=str)
def test_offsets_out_of_order_stay_inside_the_buffers(small, offsets, device):
    call = packed(device, [100, 20, 20], [10, 100, 30], dims=(64, 64), heads=(1, 1))
    call["cu_seqlens_q"] = torch.tensor(offsets, dtype=torch.int32, device=device)
    call["cu_seqlens_k"] = call["cu_seqlens_q"].clamp(max=30)
    with forced(small) as buffers:
        assert tt.flash_attn_varlen_func(**call).shape == call["q"].shape
    for count, *tiles in (buffers[name].tolist() for name in ("rounded", "exact")):
        assert count <= len(tiles) and all(0 <= tile < len(tiles) for tile in tiles[:count])


def test_a_search_accepts_the_kernel(small, device):
    call = packed(device, [1100, 3], [1100, 40], dims=(64, 64), heads=(1, 1))
    PACKED.task(*packed_call(*call.values()), "fp8").trial().check(small.config())


@pytest.mark.gpu
@pytest.mark.parametrize("dim", [64, 128])
def test_each_replay_of_a_graph_follows_its_own_offsets(small, dim, device):
    generator = torch.Generator().manual_seed(0)
    call = packed(device, [1000] * 20, [900] * 20, dims=(dim, dim), heads=(8, 4), dtype=torch.bfloat16)
    call["q"][5000:5100, 3] += 30
    with forced(small):
        tt.flash_attn_varlen_func(**call)
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
            out = tt.flash_attn_varlen_func(**call)
        for count in (19, 19, 2):
            for name in "qk":
                cuts = torch.randint(len(call[name]), (count,), generator=generator).repeat(10)[:19]
                call[f"cu_seqlens_{name}"][1:-1] = cuts.sort().values
            graph.replay()
            for rows, keys in sequences(call):
                if rows.stop > rows.start:
                    wanted = alone(call, rows, keys) if keys.stop > keys.start else torch.zeros_like(out[rows])
                    assert torch.equal(out[rows], wanted)


@pytest.mark.parametrize(("arch", "precision"), [("sm90", "fp8"), ("sm89", "int8"), ("gfx942", "int8")])
def test_the_kernels_compile_and_fit(arch, precision):
    kernels = json.loads(run_compiling("tests.ops.attention.quantised.cross_compile", arch, precision, "packed"))
    assert [(kernel["fits"], kernel["matrix"]) for kernel in kernels] == [(True, x) for x in (True, False, True, True)]
    assert max(kernel["spilled"] for kernel in kernels) <= HARMLESS_SPILL or arch != "sm90"
