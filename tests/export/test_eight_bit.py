"""A model from `tt.quantize`, and the private 8-bit ops, from export to a program with no Python."""

import subprocess

import pytest
import torch

import torch_tunedops as tt
from tests.export.model import ops_in, traced

WIDTH = 128


class Quantized(torch.nn.Module):
    """The second result goes from one product to the next in 8 bits, as it does under our backend."""

    def __init__(self):
        super().__init__()
        self.linear = torch.nn.Linear(WIDTH, WIDTH, dtype=torch.float16)
        assert tt.quantize(torch.nn.Sequential(self.linear)) == ["0"]

    def forward(self, x):
        weight = self.linear.weight, self.linear.weight_scale, self.linear.bias
        rows = torch.ops.tuned._quantize(x, "fp8", "rms_norm", None, None, 0.25, None, None)
        rows = torch.ops.tuned._scaled_product(*rows, *weight, "silu", None, None, "float8_e4m3fn", True)
        return self.linear(x), -torch.ops.tuned._scaled_product(*rows, *weight, None, None, None, "float16", False)[0]


@pytest.fixture(scope="module")
def model(device):
    torch.manual_seed(0)
    return Quantized().to(device).requires_grad_(False)


@pytest.fixture(scope="module")
def x(device):
    return torch.randn(7, WIDTH, generator=torch.Generator().manual_seed(0)).half().to(device)


def exported(model, x):
    return torch.export.export(model, (x[:5],), dynamic_shapes=({0: torch.export.Dim("tokens", max=4096)},))


@pytest.fixture(scope="module")
def package(model, x, packaged):
    program = exported(model, x)
    for name, parameter in program.named_parameters():  # On torch 2.11, AOTInductor takes no subclass of `Parameter`.
        program.state_dict[name] = torch.nn.Parameter(parameter.detach(), requires_grad=False)
    return packaged(program)


def test_a_saved_program_keeps_its_8_bit_weight_and_its_results(model, x, tmp_path):
    torch.export.save(exported(model, x), tmp_path / "model.pt2")
    loaded = torch.export.load(tmp_path / "model.pt2")
    assert ops_in(loaded) == {"tuned::scaled_linear", "tuned::_quantize", "tuned::_scaled_product"}
    assert loaded.state_dict["linear.weight"].dtype == torch.float8_e4m3fn
    torch.testing.assert_close(loaded.module()(x), model(x), rtol=0, atol=0)


def test_a_package_runs_the_same_kernels_from_python(package, model, x):
    (outputs, kernels), (expected, expected_kernels) = (
        traced(torch._inductor.aoti_load_package(package), x),
        traced(model, x),
    )
    assert kernels == expected_kernels != []
    torch.testing.assert_close(outputs, expected, rtol=0, atol=0)


def test_the_stub_differs_only_by_roundings_to_8_bits(package, build, model, x, tmp_path):
    torch.save((x,), tmp_path / "inputs.pt")
    runner = build("run_package") / "run_package"
    subprocess.run([runner, package, tmp_path / "inputs.pt", tmp_path / "outputs.pt"], check=True, timeout=60)
    for found, expected in zip(torch.load(tmp_path / "outputs.pt"), model(x), strict=True):
        assert found.dtype == expected.dtype
        assert (found - expected).norm() < 0.06 * expected.norm()
