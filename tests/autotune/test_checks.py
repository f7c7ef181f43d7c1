"""A search leaves the caller's tensors alone, and a wrong config never wins."""

import gc
import warnings
import weakref

import pytest
import torch
import triton
from triton.tools.tensor_descriptor import TensorDescriptor

import torch_tunedops as tt
from tests.autotune import kernel
from tests.autotune.kernel import HALF, OFF_BY_ONE, blocks, tuned
from torch_tunedops.arch import detect
from torch_tunedops.autotune import agreement, trial
from torch_tunedops.autotune.arguments import Copies
from torch_tunedops.autotune.task import KernelTask

pytestmark = pytest.mark.filterwarnings("error:torch_tunedops:RuntimeWarning")


def search(tuner, grid, *arguments):
    with tt.trace() as calls:
        tuner[grid](*arguments)
    assert calls[0].source == "search"
    return calls[0].config


def test_a_cold_in_place_kernel_adds_one_once(device):
    whole = torch.zeros(103, device=device)
    search(tuned(kernel.increment), blocks(100), whole[1:], 100)
    assert whole.tolist() == [0, *[1] * 100, 0, 0]


def test_one_tensor_may_be_input_and_output(device):
    with torch.inference_mode():
        x = torch.ones(100, device=device)
        search(tuned(kernel.double), blocks(100), x, x, 100)
    assert x.tolist() == [2] * 100


def test_descriptors_are_copied_and_a_configs_hook_shapes_them(device):
    def shape(arguments):
        arguments["tiles"].block_shape = [arguments["BLOCK"]]

    x = torch.zeros(128, device=device)
    configs = [triton.Config({"BLOCK": block}, pre_hook=shape) for block in (32, 64)]
    search(tuned(kernel.increment_tiles, configs), blocks(128), TensorDescriptor.from_tensor(x, [16]), 128)
    assert x.tolist() == [1] * 128


def test_copies_keep_strides_alignment_and_overlap(device):
    whole = torch.arange(64.0, device=device)
    originals = {"a": whole[1:25].view(4, 6).T, "pair": (whole[8:].view(torch.int16), torch.from_dlpack(whole[3:]))}
    twins = Copies({**originals, "empty": whole.new_empty(0)}).arguments()
    shifts = set()
    for twin, original in zip([twins["a"], *twins["pair"]], [originals["a"], *originals["pair"]], strict=True):
        assert torch.equal(twin, original) and twin.stride() == original.stride()
        shifts.add(twin.data_ptr() - original.data_ptr())
    (shift,) = shifts
    assert shift != 0 and shift % 256 == 0


def test_timing_runs_do_not_feed_on_their_own_output(device):
    cursors = []
    tuner = tuned(kernel.append, post_hook=lambda arguments, exception: cursors.append(int(arguments["cursor"])))
    log, cursor = torch.zeros(64, dtype=torch.int32, device=device), torch.zeros(1, dtype=torch.int32, device=device)
    task = KernelTask(tuner._definition, log.device, (1,), {"log": log, "cursor": cursor, "n": 7}, {})
    config, stand_in = task.defaults()[0], task.trial()
    stand_in.compile(config)
    stand_in.check(config)
    run = stand_in.runner(config)
    for _ in range(5):
        run()
    assert len(cursors) > 5 and set(cursors) == {1}
    assert not log.any() and not cursor.any()


def test_sums_in_another_order_agree_and_reset_to_zero_acts_as_in_triton(device):
    x, out = torch.rand(500, device=device), torch.full((1,), 9.0, device=device)
    tuner = tuned(kernel.total, reset_to_zero=["out"])
    search(tuner, blocks(500), x, out, 500)
    tuner[blocks(500)](x, out, 500)
    torch.testing.assert_close(out[0], 2 * x.sum(), rtol=1e-4, atol=0)


def test_restore_value_covers_a_tensor_that_is_reached_by_its_address(device):
    x = torch.zeros(100, device=device)
    table = torch.tensor([x.data_ptr()], device=device)
    search(tuned(kernel.increment_by_address, restore_value=["x"]), blocks(100), table, x, 100)
    assert x.tolist() == [1] * 100


def test_hooks_surround_each_run_on_the_copies(device):
    x, events = torch.zeros(100, device=device), []

    def before(arguments, reset_only=False):
        events.append("reset" if reset_only else "before")
        assert (arguments["x"] is x) == reset_only

    tuner = tuned(kernel.increment, pre_hook=before, post_hook=lambda arguments, exception: events.append(exception))
    search(tuner, blocks(100), x, 100)
    assert len(events) > 4 and events == ["before", None] * (len(events) // 2) + ["reset"]


def test_no_tensor_is_kept(device, monkeypatch):
    seen = []

    def spy(*arguments):
        copies = Copies(*arguments)
        seen.extend(weakref.ref(region.memory) for region in copies.regions)
        return copies

    monkeypatch.setattr(trial, "Copies", spy)
    tuner, x = tuned(kernel.increment), torch.zeros(100, device=device)
    seen.append(weakref.ref(x))
    gc.disable()
    try:
        search(tuner, blocks(100), x, 100)
        del x
        assert seen[1]() is None
    finally:
        gc.enable()
    if detect(torch.device(device)).is_interpreter:
        gc.collect()  # The interpreter leaves cycles of its own.
    assert seen[0]() is None


@pytest.mark.parametrize(("bug", "right_ones"), [(HALF, 1), (HALF, 2), (OFF_BY_ONE, 2)])
def test_a_wrong_first_config_is_outvoted(device, bug, right_ones):
    x = torch.randn(100, device=device)
    out = 2 * x  # What `torch.empty` may well return.
    configs = [{"BLOCK": 128, "BUG": bug}, {"BLOCK": 32}, {"BLOCK": 64}][: 1 + right_ones]
    assert "BUG" not in search(tuned(kernel.double, configs), blocks(100), x, out, 100)
    assert torch.equal(out, 2 * x)


def test_a_split_vote_warns_and_keeps_the_first(device):
    x = torch.randn(100, device=device)
    tuner = tuned(kernel.double, [{"BLOCK": 32}, {"BLOCK": 128, "BUG": OFF_BY_ONE}])
    with pytest.warns(RuntimeWarning, match="none has a majority"):
        assert "BUG" not in search(tuner, blocks(100), x, torch.empty_like(x), 100)


@pytest.mark.parametrize("bug", [HALF, OFF_BY_ONE])
def test_the_reference_overrules_a_majority(device, bug):
    x = torch.randn(100, device=device)
    configs = [{"BLOCK": 128, "BUG": bug}, {"BLOCK": 32}, {"BLOCK": 64, "BUG": bug}]
    tuner = tuned(kernel.double, configs, reference=lambda args: {"out": 2 * args["x"].double()})
    assert "BUG" not in search(tuner, blocks(100), x, 2 * x, 100)


def test_a_reference_may_work_in_place_or_count_on_a_filled_output(device):
    x, padded = torch.ones(100, device=device), torch.zeros(120, device=device)
    search(tuned(kernel.increment, reference=lambda args: {"x": args["x"].add_(1)}), blocks(100), x, 100)
    pad = tuned(kernel.double, reference=lambda args: {"out": torch.nn.functional.pad(2 * args["x"], (0, 20))})
    search(pad, blocks(100), x, padded, 100)
    assert padded.tolist() == [4] * 100 + [0] * 20


@pytest.mark.parametrize(
    ("reference", "cause"),
    [
        (lambda args: {"x": -args["x"]}, "differs from the reference"),
        (lambda args: args["x"], "must return a dict"),
        (lambda args: {"x": args["x"][:3]}, "shapes"),
        (lambda args: 1 / 0, "ZeroDivisionError"),
    ],
)
def test_a_bad_reference_costs_the_search_but_not_the_call(device, cache, reference, cause):
    tuner, x = tuned(kernel.increment, reference=reference), torch.zeros(100, device=device)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        tuner[blocks(100)](x, 100)
        tuner[blocks(100)](x, 100)
    assert sum(cause in str(warning.message) for warning in caught) == 1
    assert x.tolist() == [2] * 100
    assert not list(cache.rglob("*.json"))


@pytest.mark.parametrize("dtype", [torch.float64, torch.float32, torch.float16, torch.bfloat16])
def test_tolerances_allow_another_order_of_summation_but_no_missing_term(device, dtype):
    a, b = (torch.randn(64, 512, device=device).to(dtype).double() for _ in range(2))
    wide = torch.promote_types(dtype, torch.float32)
    pieces = [a[:, k : k + 16].to(wide) @ b[:, k : k + 16].to(wide).T for k in range(0, 512, 16)]
    expected = (a @ b.T).to(dtype)
    expected[0, 0] = pieces[0][0, 0] = torch.inf

    def difference(terms):
        return agreement.difference({"out": [sum(terms).to(dtype)]}, {"out": [expected]}, 0.0)

    assert difference(pieces) is None
    assert difference(pieces[:-1]) == "out"
