"""An AOTInductor package: loaded from Python it runs our kernels, and from C++ the stub's."""

import subprocess

import pytest
import torch

import torch_tunedops as tt
from tests.export.model import assert_close_to_float64, inputs, traced


@pytest.fixture(scope="module")
def loaded(package):
    return torch._inductor.aoti_load_package(package)


@pytest.fixture(scope="module")
def run_package(build):
    runner = build("run_package") / "run_package"
    return lambda *args: subprocess.run([runner, *args], capture_output=True, text=True, timeout=60)


@pytest.mark.parametrize("sizes", [(3, 12), (2, 7)])
def test_loaded_from_python_it_runs_our_kernels(loaded, program, model, device, sizes):
    args = inputs(device, *sizes)
    with tt.settings(native="never"):
        outputs, kernels = traced(loaded, *args)
        assert kernels == traced(program.run_decompositions().module(), *args)[1]
    assert len(dict(kernels)) == 13 and "native" not in dict(kernels).values()
    assert_close_to_float64(outputs, model, args)


def test_the_callers_autocast_does_not_reach_the_private_ops(device):
    """A package would read 16-bit results as the 32-bit ones that it was compiled for."""
    x = inputs(device)[0][0].float()
    with tt.settings(native="always"), torch.autocast(device, torch.bfloat16):
        found = [
            torch.ops.tuned._matmul_infer(x, x.T),
            torch.ops.tuned._linear_infer(x, x, None, None, None, None),
            torch.ops.tuned._flash_attn_infer(x, x, x, None, False, None, False),
        ]
    assert [out.dtype for out in found] == [torch.float32] * 3


def test_a_program_with_no_python_gets_the_models_results(run_package, package, model, device, tmp_path):
    args = inputs(device, batch=2, tokens=7)
    torch.save(args, tmp_path / "inputs.pt")
    done = run_package(package, tmp_path / "inputs.pt", tmp_path / "outputs.pt")
    assert done.returncode == 0, done.stderr
    assert_close_to_float64(torch.load(tmp_path / "outputs.pt"), model, args)


@pytest.mark.parametrize(
    ("saved", "complaint"), [(None, "cannot read"), ({"x": 1}, "a tuple or a list"), ([1], "only tensors")]
)
def test_the_example_explains_bad_inputs(run_package, package, tmp_path, saved, complaint):
    if saved is not None:
        torch.save(saved, tmp_path / "inputs.pt")
    done = run_package(package, tmp_path / "inputs.pt", tmp_path / "outputs.pt")
    assert done.returncode == 1 and complaint in done.stderr
