"""The vector ops as jobs for the tuner: keys, trials and searches."""

from dataclasses import replace

import pytest
import torch

import torch_tunedops as tt
from tests.ops.attention.cross_compile import ARCHES
from tests.ops.vector.oracle import EXPRESSIONS, OPERATIONS, Call, assert_accurate, gradients, typical
from torch_tunedops.ops.vector.rows import divisor
from torch_tunedops.ops.vector.tunable import shrink
from torch_tunedops.runtime.layout import Layout
from torch_tunedops.tuning.calls import RecordedCall
from torch_tunedops.tuning.contract import Config, WrongAnswer

META = torch.device("meta")
PROBES = [(name, args) for name, op in OPERATIONS.items() for _, calls in op.table_entries() for args in calls]


def describe(op, *args):
    return OPERATIONS[op].task_on(ARCHES["sm90"], META, *args)


@pytest.fixture
def cold(tmp_path):
    with tt.settings(cache_dir=tmp_path, tune="quick", native="never"):
        yield


@pytest.mark.usefixtures("cold")
def test_a_first_call_searches_and_disturbs_nothing(op, device):
    call = typical(op, batch=1)
    grad, copies = torch.randn_like(call.args[0]), [x.clone() for x in call.tensors]
    generator = torch.cuda if device == "cuda" else torch
    state = generator.get_rng_state()
    with tt.trace() as calls:
        first, second = call.ours(), call.ours()
        gradients(call, Call.ours, grad)
    assert [record.source for record in calls[:2]] == ["search", "cache"]
    assert all(record.source == "search" for record in calls if record.op.endswith("backward"))
    assert torch.equal(first, second)
    assert_accurate(first, call.pytorch(), call.exact())
    assert torch.equal(generator.get_rng_state(), state)
    assert all(map(torch.equal, call.tensors, copies))


@pytest.mark.usefixtures("cold")
def test_an_alpha_that_would_overflow_on_noise_is_searched(device):
    x = torch.full((8, 64), 2**-10, dtype=torch.float16, device=device)
    with tt.trace() as calls:
        torch.testing.assert_close(torch.ops.tuned.add(x, x, alpha=60000), torch.add(x, x, alpha=60000))
    assert calls[0].source == "search"


@pytest.mark.parametrize("fault", ["unwritten", "wrong"])
def test_a_trial_rejects_a_faulty_kernel(fault, monkeypatch):
    task = OPERATIONS["add"].task(*typical("add", length=40).positional())
    kernel = type(task.implementation)
    trial, config, sound = task.trial(), task.candidates(False)[0], kernel.program
    trial.check(config)

    def faulty(self, options):
        program = sound(self, options)
        (launch,) = program.launches
        if fault == "unwritten":
            return replace(program, launches=[replace(launch, programs=launch.programs - 1)])
        alpha = replace(launch.arguments["alpha"], value=0.55)
        return replace(program, launches=[replace(launch, arguments=launch.arguments | {"alpha": alpha})])

    monkeypatch.setattr(kernel, "program", faulty)
    with pytest.raises(WrongAnswer):
        trial.check(config)


@pytest.mark.parametrize(("op", "args"), PROBES, ids=[op for op, _ in PROBES])
def test_a_sample_is_the_same_kind_of_call(op, args):
    task = describe(op, *args)
    shrunk = shrink(task.problem.arguments, task.implementation.fixed_dim, 2**20)
    assert all(x.extent <= 2**21 for x in shrunk if isinstance(x, Layout))
    key = describe(op, *RecordedCall(op, tuple(shrunk)).outlines(META)).key()
    lengths = {"slices", "rows", "elements", "positions", "group_elements"} | (
        set() if task.implementation.fixed_dim else {"width"}
    )
    assert all(key[name] == value for name, value in task.key().items() if name not in lengths)


@pytest.mark.parametrize(("op", "args"), PROBES, ids=[op for op, _ in PROBES])
def test_a_quick_search_is_short_and_foreign_configs_are_refused(op, args):
    task = describe(op, *args)
    quick = task.candidates(False)
    assert 2 <= len(quick) <= 8
    assert task.candidates(True)[: len(quick)] == quick
    name, options = quick[0].implementation, quick[0].as_dict()
    for changed in ({"num_warps": 3}, {"num_warps": "4"}, {"other": 1}):
        assert not task.accepts(Config.of(name, **options | changed))
    assert not task.accepts(Config.of("other", **options))


@pytest.mark.parametrize("op", EXPRESSIONS)
def test_lengths_share_keys_and_kernels(op):
    keys, constants = set(), set()
    example = typical(op, length=5)
    for length in range(1000, 64000, 632):
        call = example.map(lambda x, length=length: stretched(x, length))
        task = describe(op, *call.positional())
        keys.add(tuple(task.key().items()))
        launch = task.program(task.candidates(False)[-1]).launches[-1]
        constants.add(tuple(x for x in launch.arguments.values() if isinstance(x, int)))
    assert len(keys) <= 7
    assert len(constants) <= 2


def stretched(x, length):
    return torch.empty([length if size == 5 else size for size in x.shape], dtype=x.dtype, device=META)


@pytest.mark.parametrize("value", [1, 2, 3, 7, 24, 641, 2**16 + 1, 2**30 - 1, 2**30])
def test_division_by_a_product(value):
    _, factor, shift = divisor(value).value
    top = (2**31 - 1) // value * value
    for dividend in (0, value - 1, value, top - 1, top, 2**31 - 1):
        assert dividend * factor < 2**63
        assert dividend * factor >> shift == dividend // value
