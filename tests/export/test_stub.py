"""The C++ stub: the same ops as the package's, and harmless beside it."""

import math
import re
import shutil
import sys
from functools import partial

import pytest
import torch
from torch._subclasses.fake_tensor import FakeTensorMode

import torch_tunedops as tt
from tests.export import cases
from tests.export.model import assert_as_accurate, assert_close_to_float64, inputs, traced
from tests.export.schemas import kernel_sources, registered
from tests.subprocesses import run
from torch_tunedops.library import stub as handover
from torch_tunedops.ops.scaled_linear import op as scaled_linear

PYTHON_ONLY = {
    "tuned::_attention_kept_blocks",
    "tuned::_block_sparse_attn_backward",
    "tuned::_block_sparse_attn_with_lse",
    "tuned::_causal_conv",
    "tuned::_conv_epilogue",
    "tuned::_flash_attn_backward",
    "tuned::_flash_attn_packed",
    "tuned::_group_norm_backward",
    "tuned::_layer_norm_backward",
    "tuned::_linear_backward",
    "tuned::_rms_norm_backward",
    "tuned::_rope_by_matrices",
    "tuned::_split_linear",
}
"""A new op belongs in csrc_stub/registration.cpp, or here if no exported model runs it."""

PUBLIC = sorted(name.removeprefix("tuned::") for name in registered() if "::_" not in name)
SOURCE = "registration.cpp"


@pytest.fixture(scope="module")
def alone(stub, program, device, tmp_path_factory):
    """What a process saw that loaded the stub first, three times over."""
    folder = tmp_path_factory.mktemp("alone")
    torch.export.save(program, folder / "model.pt2")
    torch.save(inputs(device), folder / "inputs.pt")
    done = run(sys.executable, "-m", "tests.export.stub_first", stub, folder, device, env={"TUNEDOPS_TUNE": "off"})
    return torch.load(folder / "found.pt", weights_only=False) | {"stderr": done.stderr}


@pytest.fixture(scope="module")
def good(device):
    return cases.good(PUBLIC, device)


def layouts(tensors):
    return [(x.shape, x.stride(), x.dtype, x.device) for x in tensors]


def placements(tensors):
    """Layouts without the strides that place no element, which each of PyTorch's kernels picks in its own way."""
    return [(x.shape, x.numel() and x.squeeze().stride(), x.dtype, x.device) for x in tensors]


def promised(name, arguments, autocast, device):
    with FakeTensorMode() as mode:
        fakes = {k: mode.from_tensor(x) if isinstance(x, torch.Tensor) else x for k, x in arguments.items()}
        return cases.outcome(name, fakes, autocast, device)


def describe(name, arguments):
    return f"{name}: { {k: layouts([x])[0] if isinstance(x, torch.Tensor) else x for k, x in arguments.items()} }"


def test_it_has_every_op_but_the_listed_ones_with_the_same_schemas_and_tags(alone):
    ours = registered()
    assert ours.keys() >= PYTHON_ONLY
    assert alone["schemas"] == {name: ours[name] for name in ours.keys() - PYTHON_ONLY}


@pytest.mark.parametrize("op", PUBLIC)
def test_values_are_pythons_and_layouts_the_fake_kernels(alone, good, device, op, monkeypatch):
    monkeypatch.setattr(scaled_linear, "rounds_input", lambda *_: False)  # As without 8-bit matrix units.
    checked = 0
    for number, case in enumerate(good):
        for name, arguments in cases.calls(case) if case.op == op else ():
            found, described = alone["outcomes"]["good", number, name], describe(name, arguments)
            with tt.settings(native="always"):
                expected = cases.outcome(name, arguments, case.autocast, device)
                if name == "_linear_train":  # Python's rounds once more than its inference op does, and the stub's not.
                    expected = *cases.outcome("_linear_infer", arguments, case.autocast, device), expected[1]
            assert isinstance(found, tuple) and isinstance(expected, tuple), (described, found, expected)
            assert placements(found) == placements(expected), described
            if name != op:  # Compiled code calls the private ops, and relies on their fake kernels.
                assert layouts(found) == layouts(promised(name, arguments, case.autocast, device)), described
            torch.testing.assert_close(found, expected, equal_nan=True, msg=partial("{}: {}".format, described))
            checked += 1
    assert checked > cases.DRAWS


def test_attentions_variants_are_as_accurate_as_pythons_in_the_fake_kernels_layouts(alone, device):
    for number, case in enumerate(cases.variants(device)):
        [(name, arguments)] = cases.calls(case)
        found, described = alone["outcomes"]["variants", number, name], describe(name, arguments)
        mask = arguments["attn_mask"]
        widened = ["query", "key", "value", *["attn_mask"] * (mask is not None and mask.is_floating_point())]
        with tt.settings(native="always"):
            expected = cases.outcome(name, arguments, case.autocast, device)
            exact = cases.outcome(name, arguments | {k: arguments[k].double() for k in widened}, False, device)
        assert isinstance(found, tuple) and isinstance(expected, tuple), (described, found, expected)
        assert layouts(found) == layouts(promised(name, arguments, case.autocast, device)), described
        if case.args[0].dtype == torch.float64:
            torch.testing.assert_close(found, exact, msg=partial("{}: {}".format, described))
        else:
            assert_as_accurate(found, expected, exact, described)


def test_the_8_bit_ops_round_as_pythons_do_in_the_fake_kernels_layouts(alone, device):
    for number, case in enumerate(cases.eight_bit(device)):
        [(name, arguments)] = cases.calls(case)
        found, described = alone["outcomes"]["8-bit", number, name], describe(name, arguments)
        with tt.settings(native="always"):
            expected = cases.outcome(name, arguments, case.autocast, device)
        assert isinstance(found, tuple) and isinstance(expected, tuple), (described, found, expected)
        assert layouts(found) == layouts(promised(name, arguments, case.autocast, device)), described
        ours, theirs = (math.prod(x.double() for x in results) for results in (found, expected))
        # Python's product rounds its sums to bf16, and the stub's does not. In e4m3 that may tip an entry by a step.
        allowed = 1e-5 if name == "_quantize" else 0.125 if len(found) == 2 else 0.03
        assert (ours - theirs).norm() <= allowed * (theirs.norm() + 1), described


def test_dropout_is_refused(alone):
    error = alone["probes"]["dropout"]
    assert isinstance(error, NotImplementedError) and "dropout_p must be 0 in the C++ stub" in str(error)


def test_offsets_that_are_out_of_order_stay_inside_the_tensors(alone):
    out, lse = alone["probes"]["jumbled"]
    assert set(out.unique().tolist()) <= {0, 1} and not lse.isnan().any()


def test_plain_attention_with_its_log_sum_exp_runs_a_fused_kernel(alone):
    assert any("_scaled_dot_product_" in op for op in alone["probes"]["causal ops"])


def test_long_sequences_never_hold_all_their_scores(alone):
    assert 0 < alone["probes"]["largest"] <= 2**26  # All of them take 2**32 bytes.


def test_mistakes_get_pythons_exception_type_and_its_words(alone, device):
    def opening(error):
        """The words before the first shape, dtype, device or list, which the languages print differently."""
        return re.match(r"[A-Za-z_ ]*?(?= ?(?:[^A-Za-z_ ]|torch\.|Half|Float8|$))", str(error))[0]

    for number, case in enumerate(cases.mistakes(device)):
        for name, arguments in cases.calls(case):
            found, described = alone["outcomes"]["mistakes", number, name], describe(name, arguments)
            with FakeTensorMode(allow_non_fake_inputs=True):
                expected = cases.outcome(name, arguments, False, device)
            assert isinstance(expected, Exception), described
            assert type(found) is type(expected), (described, found)
            assert opening(found) == opening(expected) != "", described


def test_an_exported_program_runs_on_the_stub_alone(alone, model, device):
    assert_close_to_float64(alone["program"], model, inputs(device))


def test_the_package_takes_over_from_a_stub_that_came_first(alone, program, device):
    schemas, sources, (outputs, kernels) = alone["afterwards"]
    expected, expected_kernels = traced(program.module(), *inputs(device))
    assert schemas == registered()
    assert SOURCE not in sources
    assert "Overriding" not in alone["stderr"]
    assert kernels == expected_kernels != []
    torch.testing.assert_close(outputs, expected, rtol=0, atol=0)


def test_a_stub_that_comes_second_registers_nothing(stub, device, tmp_path):
    before = registered(), kernel_sources()
    for path in (stub, stub, shutil.copy(stub, tmp_path)):
        torch.ops.load_library(path)
    assert (registered(), kernel_sources()) == before
    with tt.trace() as calls:
        torch.ops.tuned.rms_norm(inputs(device)[0])
    assert [call.op for call in calls] == ["rms_norm"]


def test_a_stub_with_another_schema_is_refused(monkeypatch):
    monkeypatch.setattr(torch.ops.tuned_stub, "release_matmul", pytest.fail, raising=False)
    with pytest.raises(ImportError, match=r"defines tuned::matmul\(Tensor a, Tensor b\).*build it from this release"):
        handover.define(None, "matmul(Tensor a, Tensor b, int c) -> Tensor", ())
