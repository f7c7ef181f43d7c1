"""Export, save, load in a fresh process, and run."""

from collections import Counter

import pytest
import torch

import torch_tunedops as tt
from tests.export.model import DYNAMIC_SHAPES, WIDTH, assert_close_to_float64, inputs, ops_in, traced
from tests.export.schemas import registered
from tests.subprocesses import run_module

VARIANTS = ["plain", "plain-decomposed", "strict", "strict-decomposed", "static-stock-layer"]
PUBLIC = {name for name in registered() if not name.startswith("tuned::_")}
VARIANT = {"tuned::_flash_attn_with_lse"}  # `flash_attn_func` has no public op.


class StockLayer(torch.nn.Module):
    """Knows nothing of this package, and reaches it only through the patch. `eval()` would bypass SDPA."""

    def __init__(self):
        super().__init__()
        self.layer = torch.nn.TransformerDecoderLayer(WIDTH, 2, 16, dropout=0.0, batch_first=True, dtype=torch.float16)

    def forward(self, x, context, keep):
        return (self.layer(x, context, tgt_key_padding_mask=~keep),)


@pytest.fixture(scope="module")
def programs(model, program, device):
    with tt.patch_sdpa():
        strict = torch.export.export(model, inputs(device), dynamic_shapes=DYNAMIC_SHAPES, strict=True)
    found = {"plain": program, "strict": strict}
    return found | {f"{name}-decomposed": exported.run_decompositions() for name, exported in found.items()}


@pytest.fixture(scope="module")
def results(programs, model, device, tmp_path_factory):
    """For each variant, what the loaded program gave and what its original does, on sizes that export did not see."""
    folder, other = tmp_path_factory.mktemp("programs"), inputs(device, batch=2, tokens=7)
    layer, layer_inputs = StockLayer().to(device), (other[0], other[0][:, :5].contiguous(), other[3])
    with tt.patch_sdpa(), tt.settings(tune="off"):
        expected = dict.fromkeys(["plain", "strict"], traced(model, *other))
        decomposed = traced(programs["plain-decomposed"].module(), *other)
        expected |= dict.fromkeys(["plain-decomposed", "strict-decomposed"], decomposed)
        saved = {name: (exported, other) for name, exported in programs.items()}
        expected["static-stock-layer"] = traced(layer, *layer_inputs)
        saved["static-stock-layer"] = torch.export.export(layer, layer_inputs), layer_inputs
    for name, (exported, args) in saved.items():
        torch.export.save(exported, folder / f"{name}.pt2")
        torch.save(args, folder / f"{name}.inputs")
    run_module("tests.export.run_saved", folder, env={"TUNEDOPS_TUNE": "off", "TUNEDOPS_NATIVE": "race"})
    loaded = torch.load(folder / "results.pt")
    return {name: (loaded[name], expected[name]) for name in VARIANTS}


@pytest.mark.parametrize("name", ["plain", "strict"])
def test_the_graph_names_every_public_op_and_decomposes_to_the_private_ones(programs, name):
    assert ops_in(programs[name]) == PUBLIC | VARIANT
    assert ops_in(programs[f"{name}-decomposed"]) == {f"{op.replace('::', '::_')}_infer" for op in PUBLIC} | VARIANT


@pytest.mark.parametrize("name", VARIANTS)
def test_a_loaded_program_runs_the_same_kernels_to_the_same_bits(results, name):
    (outputs, kernels), (expected, expected_kernels) = results[name]
    assert "flash_attn" in dict(kernels)
    assert kernels == expected_kernels
    torch.testing.assert_close(outputs, expected, rtol=0, atol=0)


def test_decomposing_leaves_pytorch_only_the_calls_that_aotinductor_cannot_make(results, model, device):
    (outputs, kernels), (_, all_kernels) = results["plain-decomposed"][0], results["plain"][0]
    assert {op for op, _ in Counter(all_kernels) - Counter(kernels)} == {"add"}
    assert [op for op, _ in kernels].count("add") == 3
    assert_close_to_float64(outputs, model, inputs(device, batch=2, tokens=7))


def test_a_graph_decomposed_for_inference_gives_the_models_gradients(programs, model, device):
    def gradient(module):
        x, *others = inputs(device)
        outputs = module(x.requires_grad_(), *others)
        return [torch.autograd.grad(out, x, out.detach().nan_to_num().sin(), retain_graph=True)[0] for out in outputs]

    with tt.settings(native="always"), torch.nn.attention.sdpa_kernel(torch.nn.attention.SDPBackend.MATH):
        torch.testing.assert_close(gradient(programs["plain-decomposed"].module()), gradient(model))
