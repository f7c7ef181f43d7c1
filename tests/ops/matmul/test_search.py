"""Keys, trials and the first call."""

import json
from dataclasses import replace

import pytest
import torch

import torch_tunedops as tt
from tests.ops.attention import layouts
from tests.ops.attention.cross_compile import ARCHES
from tests.ops.attention.oracle import same_bits
from tests.ops.matmul.oracle import Matmul, assert_right, linear, mapped, matmul
from torch_tunedops.library.registry import dispatcher_for
from torch_tunedops.ops.matmul import samples
from torch_tunedops.ops.matmul.op import LINEAR
from torch_tunedops.ops.matmul.table_shapes import Probe
from torch_tunedops.ops.matmul.tunable import MatmulTunable
from torch_tunedops.tuning.contract import NATIVE, Cautious, WrongAnswer

META = torch.device("meta")


def describe(call):
    return dispatcher_for(call.op).describe(*call)


def on(arch, probe):
    return LINEAR.task_on(ARCHES[arch], META, *probe.arguments())


def traced(call):
    with tt.trace() as calls:
        out = call.ours()
    return out, calls[0]


def full(**options):
    return linear((2, 24), 40, 32, "geglu", gate=(2, 1), residual=(2, 24), **options)


@pytest.mark.parametrize("make", [full, lambda: linear(1, 40, 32), lambda: matmul((2, 24, 16), (2, 16, 8))])
def test_a_cold_call_behaves_as_a_warm_one(cold, make):
    call, state = make(), torch.get_rng_state()
    (first, searched), (second, recalled) = traced(call), traced(call)
    assert (searched.source, recalled.source) == ("search", "cache")
    assert same_bits(first, second) and same_bits(torch.get_rng_state(), state)
    assert_right(first, make())


def test_a_tampered_entry_is_refused(cold):
    traced(full())
    (path,) = cold.rglob("*.json")
    entry = json.loads(path.read_text()) | {"native_wins": False}
    for name in [None, *entry["config"]]:
        path.write_text(json.dumps(entry | {"config": entry["config"] | ({name: 3000} if name else {})}))
        dispatcher_for("linear").forget()
        with tt.settings(tune="off", native="never"):
            assert (traced(full())[1].source == "cache") == (name is None)


LAYOUTS = {
    "cut from wider": lambda: mapped(full(), lambda x: layouts.cut_from_wider(x) if x.dim() > 1 else x),
    "every other column": lambda: mapped(full(), layouts.every_other_column),
    "one element in": lambda: mapped(full(), layouts.one_element_in),
    "odd sizes": lambda: linear(3, 5, 7, gate=(3,)),
    "shared left": lambda: Matmul(matmul((16, 24), (1,)).a.t(), matmul((3, 16, 8), (1,)).a),
    "two batch dims": lambda: matmul((2, 1, 8, 16), (3, 16, 8)),
    "vectors": lambda: matmul((16,), (16,)),
}


@pytest.mark.parametrize("name", LAYOUTS)
def test_a_sample_has_the_calls_layout_and_is_right_for_both_sides(name):
    task = describe(LAYOUTS[name]())
    found = task.trial()
    sample = found.samples[0]
    again = task.op.task(*sample.args)
    assert again.key() | {"slices": 0} == task.key() | {"slices": 0}
    config = task.candidates(False)[0]
    found.check(config)
    theirs = found.runner(NATIVE)()
    torch.testing.assert_close(found.runner(config)().reshape(theirs.shape), theirs, rtol=0.05, atol=0.1)


@pytest.mark.parametrize(
    "fault",
    [lambda p: replace(p, k=p.k - 8), lambda p: replace(p, bias=None), lambda p: replace(p, activation="swiglu")],
    ids=["short sum", "no bias", "other activation"],
)
def test_the_trial_rejects_a_wrong_kernel_even_after_a_right_one(monkeypatch, fault):
    task = describe(full())
    program, spoil = MatmulTunable.program, [lambda p: p]

    def spoilt(task, config):
        return program(task.with_problem(spoil[0](task.problem)), config)

    monkeypatch.setattr(MatmulTunable, "program", spoilt)
    config, found = task.defaults()[-1], task.trial()
    found.check(config)
    spoil[0] = fault
    with pytest.raises(WrongAnswer):
        found.check(config)


def test_only_a_plain_product_needs_a_clear_lead_over_cublas():
    plain, fused = (on("sm90", Probe(512, 1280, 1280, activation)) for activation in (None, "gelu"))
    assert isinstance(plain, Cautious)
    assert plain.lead_needed(7e-6) > 1e-6 and plain.lead_needed(1e-3) > 2e-5
    assert [fused.lead_needed(seconds) for seconds in (5e-5, 2e-4, 1e-3)] == pytest.approx([-5e-6, -15e-6, 0])


def test_200_lengths_share_a_few_keys():
    tasks = [on("sm90", Probe(round(1024 * 64 ** (i / 199)), 3072, 3072)) for i in range(200)]
    assert len({tuple(task.key().items()) for task in tasks}) <= 25
    assert len({config for task in tasks for config in task.candidates(False)}) <= 8


def test_different_kinds_of_work_have_different_keys():
    call = linear(24, 40, 32)
    kinds = [call, call._replace(bias=None), call._replace(activation="gelu"), mapped(call, torch.Tensor.half)]
    kinds += [
        call._replace(weight=call.weight.mT.contiguous().mT),
        call._replace(input=layouts.one_element_in(call.input)),
    ]
    kinds += [linear(24, 40, 32, **terms) for terms in ({"gate": ()}, {"gate": (24,)}, {"residual": (24,)})]
    keys = [describe(kind).key() for kind in kinds] + [dispatcher_for("linear").describe(*call, True).key()]
    assert len({tuple(key.items()) for key in keys}) == len(keys)


@pytest.mark.parametrize("sizes", [(2**22, 13824, 5120), (1, 2**20, 2**16), (8, 8, 2**29), (2**29, 8, 8)], ids=str)
def test_a_huge_call_is_searched_on_a_bounded_one(sizes):
    p = samples.shrink(on("sm90", Probe(*sizes)).problem)
    assert 0 < 2 * p.m * p.n * p.k <= 1e12
    assert p.m * p.k + p.k * p.n + p.m * p.n <= 2**28


def test_the_whole_space_varies_everything_that_is_searched():
    def values(probe, arch, name):
        return {config.as_dict().get(name) for config in on(arch, probe).candidates(True)} - {None}

    large, training = Probe(4096, 4096, 4096), Probe(4096, 4096, 4096, "gelu", saves=True)
    for name in ("rows", "columns", "depth", "order", "group", "descriptors", "persistent", "num_warps", "num_stages"):
        assert len(values(large, "sm90", name)) > 1, name
    assert values(large, "sm90", "subtiles") == values(training, "sm90", "saved_subtiles") == {1, 2, 4}
    assert values(large, "sm80", "subtiles") == {1} and values(large, "sm80", "descriptors") == {False}
    assert len(values(Probe(16, 1024, 8192), "sm80", "splits")) > 2
    assert values(large, "gfx942", "waves_per_eu") and not values(large, "sm90", "waves_per_eu")
