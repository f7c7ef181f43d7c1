"""Which linears are converted, and what is refused."""

import re

import pytest
import torch
from torch import nn

import torch_tunedops as tt
from tests.integrations.checks import require
from tests.quantization import models
from tests.quantization.layers import WIDTH, mlp, quantized_mlp, rows, run, snapshot

BLOCK = r"(single_)?transformer_blocks\.\d\.(attn\d?\.|ff(_context)?\.|(img|txt)_mlp\.|proj_)"
CONVERTED = {
    "sdxl": r".*\.attentions\.",
    "ddpm": r".*\.attentions\.",
    "wan": r"blocks\.",
    "z_image": r"(layers|\w+_refiner)\.0\.(attention|feed_forward)\.",
    "t5": r".*\.([qkvo]|wi_\d)$",
    "llama": r"model\.layers\.",
    "dinov2": r"dinov2\.encoder\.",
}


def linear():
    return nn.Linear(WIDTH, WIDTH)


@pytest.mark.parametrize("name", models.BUILDERS)
def test_the_blocks_attention_and_mlp_are_converted_and_nothing_else(name, any_width):
    model = models.BUILDERS[name]()
    linears = [name for name, module in model.named_modules() if isinstance(module, nn.Linear)]
    expected = [x for x in linears if re.match(CONVERTED.get(name, BLOCK), x)]
    assert 4 <= len(expected) < len(linears)
    assert tt.quantize(model) == expected
    assert [name for name, x in model.named_modules() if hasattr(x, "weight_scale")] == expected
    assert model.dtype == torch.float32


def test_a_lone_block_or_linear_is_converted(any_width):
    block = models.BUILDERS["flux"]().transformer_blocks[0]
    names = tt.quantize(block)
    assert len(names) == 12 and {name.split(".")[0] for name in names} == {"attn", "ff", "ff_context"}
    assert tt.quantize(linear()) == [""]


def test_a_sequential_of_blocks_is_a_stack():
    model = nn.ModuleDict(dict(first=linear(), blocks=nn.Sequential(mlp(), mlp()), last=linear()))
    assert tt.quantize(model) == ["blocks.0.0", "blocks.0.2", "blocks.1.0", "blocks.1.2"]


def test_a_compiled_model_is_converted_through_its_wrapper():
    assert tt.quantize(torch.compile(mlp(), backend="eager")) == ["_orig_mod.0", "_orig_mod.2"]


def test_narrow_linears_stay():
    shapes = [(576, 192), (256, 256), (128, 128), (127, 4096), (4096, 64)]
    assert tt.quantize(nn.Sequential(*(nn.Linear(*shape) for shape in shapes))) == ["0", "1", "2"]


def test_tied_weights_stay_and_a_shared_layer_is_converted_once():
    shared = linear()
    model = nn.Sequential(nn.Embedding(WIDTH, WIDTH), linear(), shared, shared)
    model[1].weight = model[0].weight
    assert tt.quantize(model, skip=["3"]) == []
    assert tt.quantize(model) == ["2"]


def test_linears_with_behaviour_of_their_own_stay():
    class Doubling(nn.Linear):
        def forward(self, x):
            return 2 * super().forward(x)

    normed = nn.utils.parametrizations.weight_norm(linear()), nn.utils.spectral_norm(linear())
    assert tt.quantize(nn.Sequential(Doubling(WIDTH, WIDTH), *normed, linear())) == ["3"]


def test_a_linear_stays_if_its_owner_reads_its_weight():
    class Reader(nn.Module):
        def __init__(self):
            super().__init__()
            self.a, self.b, self.c, self.inner = linear(), linear(), linear(), nn.ModuleDict(dict(d=linear()))
            nn.init.eye_(self.a.weight)

        @torch.no_grad()
        def forward(self, x):
            return self.helper(self.a(x) @ self.b.weight)

        def helper(self, x):
            return sum(y @ self.inner.d.weight for y in self.c(x))

    assert tt.quantize(Reader()) == ["a", "c"]
    # In eval mode this layer hands all of its weights to one fused op.
    assert tt.quantize(nn.TransformerEncoderLayer(WIDTH, 2, WIDTH)) == []
    assert tt.quantize(nn.TransformerDecoderLayer(WIDTH, 2, WIDTH)) == ["linear1", "linear2"]


@pytest.mark.parametrize("declaration", ["_keep_in_fp32_modules", "_skip_layerwise_casting_patterns"])
def test_a_models_declarations_count(declaration):
    model = type("Declaring", (nn.ModuleDict,), {declaration: ["careful"]})(dict(careful=mlp(), other=linear()))
    assert tt.quantize(nn.Sequential(model, linear())) == ["0.other", "1"]


@pytest.mark.parametrize(
    ("skip", "expected"),
    [(["a"], ["ab.0", "ab.2"]), (iter(["a.0", "ab"]), ["a.2"]), (["*.2"], ["a.0", "ab.0"]), ([""], [])],
)
def test_skip_takes_names_and_patterns(skip, expected):
    assert tt.quantize(nn.ModuleDict(dict(a=mlp(), ab=mlp())), skip=skip) == expected


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        (dict(precision="int4"), ValueError, "precision must be 'fp8' or 'int8', but is 'int4'"),
        (dict(precision=torch.int8), ValueError, "precision must be"),
        (dict(skip="mlp"), TypeError, r"write skip=\['mlp'\]"),
        (dict(skip=None), TypeError, "skip must be a list"),
        (dict(skip=[nn.GELU()]), TypeError, "of type GELU"),
        (dict(skip=["mlp.0", "mpl.2"]), ValueError, "'mpl.2', which names no module.*did you mean 'mlp.2'"),
        (dict(skip=["2"]), ValueError, r"did you mean '\*.2'"),
    ],
)
def test_a_bad_argument_changes_nothing(arguments, error, message):
    model = nn.ModuleDict(dict(mlp=mlp()))
    before = snapshot(model)
    with pytest.raises(error, match=message):
        tt.quantize(model, **arguments)
    assert snapshot(model) == before


def test_a_bad_last_layer_leaves_the_first_as_it_was():
    model = mlp()
    model[2].to(torch.float8_e5m2)
    before = snapshot(model)
    with pytest.raises(TypeError, match=r"weight of '2' must be float16.*but is torch\.float8_e5m2"):
        tt.quantize(model)
    assert snapshot(model) == before
    assert tt.quantize(model, skip=["2"]) == ["0"]


def test_what_torchao_has_quantised_is_refused():
    torchao, model = require("torchao.quantization"), mlp()
    torchao.quantize_(model, torchao.Float8WeightOnlyConfig(set_inductor_config=False))
    with pytest.raises(TypeError, match="must be a plain parameter, but is a Float8Tensor"):
        tt.quantize(model)


def test_a_pipeline_is_refused():
    diffusers = require("diffusers")
    with pytest.raises(TypeError, match=r"such as pipe\.transformer, but is a DDPMPipeline"):
        tt.quantize(diffusers.DDPMPipeline(models.unconditional_unet(), diffusers.DDPMScheduler()))


def test_a_second_call_changes_nothing():
    model = quantized_mlp("fp8")
    before = snapshot(model)
    assert tt.quantize(model) == []
    with pytest.raises(ValueError, match="'0' is in fp8 already"):
        tt.quantize(model, "int8")
    assert snapshot(model) == before
    run(model, rows())
