"""`_split_linear`: a linear of two tensors that stand side by side along K."""

from dataclasses import replace

import pytest
import torch
from torch.utils.flop_counter import FlopCounterMode

import torch_tunedops as tt
from tests.ops.attention import layouts
from tests.ops.attention.cross_compile import ARCHES
from tests.ops.attention.oracle import same_bits
from tests.ops.matmul.kernels import KERNELS
from tests.ops.matmul.oracle import assert_right, linear
from torch_tunedops.arch import detect
from torch_tunedops.library.registry import dispatcher_for
from torch_tunedops.ops.matmul import native
from torch_tunedops.ops.matmul.hopper import implementation
from torch_tunedops.ops.matmul.hopper.implementation import Hopper
from torch_tunedops.ops.matmul.op import LINEAR
from torch_tunedops.tuning.contract import NATIVE, WrongAnswer
from torch_tunedops.tuning.tabulate import meta

split_linear = torch.ops.tuned._split_linear.default
FUSED = dict(gate=(2, 1), residual=(2, 70))


def parts(call, seam):
    return [x.clone(memory_format=torch.contiguous_format) for x in call.input.tensor_split([seam], -1)]


def run(config, call, inputs):
    with dispatcher_for("linear").force(config), tt.trace() as calls:
        out = split_linear(*inputs, *call[1:])
    assert [(record.op, record.implementation) for record in calls] == [("linear", config.implementation)]
    return out


def describe(call, seam):
    first, rest = parts(call, seam)
    return dispatcher_for("linear").describe(first, *call[1:], False, rest)


SMALL_TILES = dict(rows=64, columns=64, subtiles=2, saved_subtiles=2)
CASES = {
    "a gate for each sample": (lambda: linear((2, 70), 136, 200, **FUSED), 128, dict(last_wave="whole")),
    "halved tiles": (lambda: linear(130, 264, 136, "geglu", dtype=torch.float16), 64, dict(columns=256, rows=64)),
    "one row": (lambda: linear(1, 8, 72, bias=False), 64, SMALL_TILES | dict(last_wave="whole")),
}


@pytest.mark.hopper
@pytest.mark.parametrize("name", CASES)
def test_the_hopper_kernel_reads_both_parts_in_place_and_gives_the_same_bits(name, hopper, monkeypatch):
    make, seam, options = CASES[name]
    call, kernel = make(), hopper.but(**options)
    monkeypatch.setattr(native, "joined", pytest.fail)
    out = run(kernel.config, call, parts(call, seam))
    assert_right(out, call)
    assert same_bits(out, kernel.run(call))


@pytest.mark.hopper
@pytest.mark.parametrize("seam", [64, 128, 192])
def test_the_seam_may_fall_anywhere_in_a_last_wave_that_is_split_along_k(seam, hopper, monkeypatch):
    call, kernel = linear(70, 72, 264, residual=(70,)), hopper.but(**SMALL_TILES, last_wave="split")
    monkeypatch.setattr(implementation, "_last_wave", lambda *_: (2, 2, 2))
    out = run(kernel.config, call, parts(call, seam))
    assert_right(out, call)
    assert same_bits(out, kernel.run(call))


@pytest.mark.hopper
def test_eight_partial_sums_are_added_up(hopper):
    call, config = linear(130, 136, 6208, residual=(130,)), hopper.but(**SMALL_TILES, last_wave="split").config
    (first, rest), device = parts(call, 1024), call.input.device
    args = first, *call[1:], False, rest
    task = LINEAR.task_on(replace(detect(device), processors=8), device, *args)
    assert task.program(config).launches[0].arguments["work"].value[:2] == (8, 8)
    assert_right(task.build(config)(*args), call)


def test_the_concatenation_that_is_saved_makes_room_for_partial_sums():
    def pieces(input, rest):
        task = LINEAR.task_on(ARCHES["sm90"], input.device, input, meta(3072, 15360), *[None] * 4, False, rest)
        config = next(x for x in task.candidates(False) if x.as_dict().get("last_wave") == "split")
        return task.program(config).launches[0].arguments["work"].value[3]

    assert (pieces(meta(1536, 15360), None), pieces(meta(1536, 3072), meta(1536, 12288))) == (3, 8)


@pytest.mark.gpu
def test_a_flux_block(hopper):
    call = linear((1, 4608), 3072, 15360, gate=(1, 1), residual=(1, 4608))
    for last_wave in ("halved", "split"):
        kernel = hopper.but(last_wave=last_wave)
        assert same_bits(run(kernel.config, call, parts(call, 3072)), kernel.run(call))


@pytest.mark.parametrize("name", ["pointers", "native", pytest.param("hopper", marks=pytest.mark.hopper)])
def test_no_partial_sum_is_rounded(name, request):
    """The first part sums to more than float16 holds."""
    config = (
        NATIVE if name == "native" else (request.getfixturevalue(name) if name == "hopper" else KERNELS[name]).config
    )
    call = linear(8, 8, 256, dtype=torch.float16)
    call.input[:, :128], call.input[:, 128:], call.weight[:], call.bias[:] = 1024, -1024, 2, 0.75
    assert run(config, call, parts(call, 128)).unique().tolist() == [0.75]


@pytest.mark.parametrize(
    ("seam", "change"),
    [
        (64, torch.clone),
        (40, torch.clone),
        (0, torch.clone),
        (64, layouts.one_element_in),
        (64, layouts.cut_from_wider),
    ],
)
def test_other_kernels_and_other_parts_are_concatenated_first(seam, change):
    call = linear((2, 70), 24, 88, **FUSED)
    assert_right(run(KERNELS["pointers"].config, call, map(change, parts(call, seam))), call)


@pytest.mark.hopper
def test_a_search_has_its_own_key_and_checks_the_seam(hopper, cold, monkeypatch):
    call = linear(40, 24, 328, residual=(40,))
    task, sound = describe(call, 192), Hopper.program
    assert task.key() != dispatcher_for("linear").describe(*call).key()
    trial = task.trial()
    trial.check(hopper.config)
    torch.testing.assert_close(trial.runner(hopper.config)(), trial.runner(NATIVE)(), rtol=0.05, atol=0.1)

    def without_the_rest(kernel, options):
        program = sound(kernel, options)
        (launch,) = program.launches
        return replace(program, launches=[replace(launch, arguments={**launch.arguments, "rest": None, "seam": None})])

    monkeypatch.setattr(Hopper, "program", without_the_rest)
    with pytest.raises(WrongAnswer):
        trial.check(hopper.config)


def test_the_first_call_searches(cold):
    call = linear(24, 24, 88, "relu")
    with tt.trace() as calls:
        first, second = (split_linear(*parts(call, 64), *call[1:]) for _ in range(2))
    assert [record.source for record in calls] == ["search", "cache"] and same_bits(first, second)
    assert_right(first, call)


def test_the_fake_kernel_the_flops_and_bad_parts():
    call = linear((2, 70), 24, 88, **FUSED)
    first, rest = parts(call, 64)
    with tt.settings(tune="off"):
        torch.library.opcheck(split_linear, (first, rest, *call[1:]), test_utils=("test_schema", "test_faketensor"))
        with FlopCounterMode(display=False) as counter:
            split_linear(first, rest, *call[1:])
    assert counter.get_total_flops() == 2 * 140 * 24 * 88
    for bad, message in [(rest[:1], "all but their last dim"), (rest.float(), "dtype"), (first, "weight")]:
        with pytest.raises(RuntimeError, match=message):
            split_linear(first, bad, *call[1:])
