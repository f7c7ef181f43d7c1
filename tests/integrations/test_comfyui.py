"""The ComfyUI node, driven the way ComfyUI drives it. ComfyUI itself is not a package that tests can install."""

import math
import runpy
from unittest.mock import Mock

import pytest
import torch

import torch_tunedops as tt
from tests.integrations.checks import distance, only_our_kernels, served
from torch_tunedops.integrations import comfyui

KEY = "optimized_attention_override"
# The batch equals the heads, so that a mask read along the wrong one gives a wrong answer, not an error.
BATCH, HEADS, QUERIES, KEYS, DIM = 2, 2, 5, 7, 16


class Patcher:
    """A model whose clone shares its options, which is the worst that a node can meet."""

    def __init__(self, model_options):
        self.model_options = model_options

    def clone(self):
        return Patcher(self.model_options)


def patch(model):
    node = comfyui.NODE_CLASS_MAPPINGS["TunedAttention"]
    (patched,) = getattr(node(), node.FUNCTION)(model=model)
    return patched


def call(original, *args, earlier=None, **kwargs):
    options = patch(Patcher({"transformer_options": {KEY: earlier} if earlier else {}})).model_options
    options = options["transformer_options"]
    return options[KEY](original, *args, **kwargs, transformer_options=options, _inside_attn_wrapper=True)


def operands(device, heads=HEADS, key_heads=HEADS, dim=DIM):
    generator = torch.Generator().manual_seed(0)
    shapes = [(BATCH, heads, QUERIES, dim), *[(BATCH, key_heads, KEYS, dim)] * 2]
    return [torch.randn(shape, generator=generator).half().to(device) for shape in shapes]


def merged(x):
    return x.transpose(1, 2).reshape(BATCH, x.shape[2], -1)


def formula(q, k, v, bias=0, scale=DIM**-0.5):
    q, k, v = (x.double().repeat_interleave(q.shape[1] // x.shape[1], dim=1) for x in (q, k, v))
    return (q @ k.mT * scale + bias).softmax(-1) @ v


def assert_served(expected, *args, **kwargs):
    original = Mock()
    with only_our_kernels() as calls:
        out = call(original, *args, **kwargs)
    original.assert_not_called()
    assert served(calls) == {"flash_attn": 1}
    assert out.dtype == torch.float16
    assert distance(out, expected) < torch.finfo(torch.float16).eps


@pytest.mark.parametrize("skip_output_reshape", [False, True])
@pytest.mark.parametrize("skip_reshape", [False, True])
def test_layouts(skip_reshape, skip_output_reshape, device):
    qkv = operands(device)
    expected = formula(*qkv) if skip_output_reshape else merged(formula(*qkv))
    inputs = qkv if skip_reshape else map(merged, qkv)
    assert_served(expected, *inputs, HEADS, None, torch.float32, skip_reshape, skip_output_reshape=skip_output_reshape)


@pytest.mark.parametrize("dtype", [torch.bool, torch.float16, torch.float32], ids=str)
@pytest.mark.parametrize(
    ("shape", "meaning"),
    [
        ((QUERIES, KEYS), (1, 1, QUERIES, KEYS)),
        ((BATCH, QUERIES, KEYS), (BATCH, 1, QUERIES, KEYS)),
        ((BATCH, 1, KEYS), (BATCH, 1, 1, KEYS)),
        ((1, HEADS, QUERIES, KEYS), (1, HEADS, QUERIES, KEYS)),
    ],
)
def test_masks(shape, meaning, dtype, device):
    qkv = operands(device)
    values = (2 * torch.arange(math.prod(shape), device=device).view(shape)).sin()
    mask = values > 0 if dtype == torch.bool else values.to(dtype)
    bias = torch.where(mask, 0, -math.inf) if dtype == torch.bool else mask
    assert_served(merged(formula(*qkv, bias.view(meaning))), *map(merged, qkv), heads=HEADS, mask=mask)


@pytest.mark.parametrize("masked", [False, True])
def test_scale_and_grouped_heads(masked, device):
    qkv = operands(device, heads=4)
    mask = torch.arange(KEYS, device=device).half()[None] if masked else None
    expected = merged(formula(*qkv, mask if masked else 0, scale=0.5))
    assert_served(expected, *map(merged, qkv), 4, mask, scale=0.5, enable_gqa=True, low_precision_attention=False)


@pytest.mark.parametrize("demand", [dict(low_precision_attention=False), dict(attn_precision=torch.float32)], ids=str)
def test_a_layer_that_forbids_low_precision_never_runs_in_8_bits(demand, device):
    original = Mock()
    with tt.settings(attention_precision="int8"), tt.trace() as calls:
        out = call(original, *map(merged, operands(device, dim=64)), HEADS, **demand)
    assert out is original.return_value and [x.reason for x in calls] == ["the model forbids 8 bits in this call"]


DECLINED = {
    "float64": lambda q, k, v: ((q.double(), k.double(), v.double(), HEADS), {}),
    "mixed dtypes": lambda q, k, v: ((q, k, v.bfloat16(), HEADS), {}),
    "gradients": lambda q, k, v: ((q.requires_grad_(), k, v, HEADS), {}),
    "a device without kernels": lambda q, k, v: ((q.to("meta"), k.to("meta"), v.to("meta"), HEADS), {}),
    "a wide head": lambda q, k, v: ((*(x.repeat(1, 1, 17) for x in (q, k, v)), 1), {}),
    "an unknown argument": lambda q, k, v: ((q, k, v, HEADS), dict(tau=0.5)),
    "other names for q, k and v": lambda q, k, v: ((), dict(query=q, key=k, value=v, heads=HEADS)),
    "a mask for each sample's keys": lambda q, k, v: ((q, k, v, HEADS, k[..., 0] > 0), {}),
    "an integer mask": lambda q, k, v: ((q, k, v, HEADS, (k[:1, :, 0] > 0).long()), {}),
    "fewer key heads without enable_gqa": lambda q, k, v: ((q, k[..., :DIM], v[..., :DIM], HEADS), {}),
    "heads that do not divide": lambda q, k, v: ((q, k, v, 3), {}),
    "no keys": lambda q, k, v: ((q, k[:, :0], v[:, :0], HEADS), {}),
}


@pytest.mark.parametrize("case", DECLINED)
def test_what_the_kernels_cannot_do_is_handed_on_untouched(case, device):
    args, kwargs = DECLINED[case](*map(merged, operands(device)))
    original = Mock()

    with tt.trace() as calls:
        out = call(original, *args, **kwargs)

    assert out is original.return_value
    original.assert_called_once()
    assert list(map(id, original.call_args.args)) == list(map(id, args))
    assert original.call_args.kwargs.keys() == {*kwargs, "transformer_options", "_inside_attn_wrapper"}
    assert [(call.source, bool(call.reason)) for call in calls] == [("fallback", True)]


def sharpen(attention, q, *args, **kwargs):
    """Another node's override, which changes what attention computes."""
    return attention(2 * q, *args, **kwargs)


def test_an_earlier_override_keeps_its_effect_and_gets_our_kernels(device):
    q, k, v = operands(device)
    assert_served(merged(formula(2 * q, k, v)), *map(merged, (q, k, v)), HEADS, earlier=sharpen)


def test_an_earlier_override_with_a_kernel_of_its_own_keeps_it(device):
    earlier = Mock()
    with tt.trace() as calls:
        assert call(Mock(), *map(merged, operands(device)), HEADS, earlier=earlier) is earlier.return_value
    assert not calls


def test_the_override_compiles_into_one_graph(device):
    q, k, v = operands(device)
    override = patch(Patcher({"transformer_options": {KEY: sharpen}})).model_options["transformer_options"][KEY]
    compiled = torch.compile(lambda *qkv: override(None, *qkv, HEADS), backend="eager", fullgraph=True)
    with only_our_kernels() as calls:
        out = compiled(*map(merged, (q, k, v)))
    assert served(calls) == {"flash_attn": 1}
    assert distance(out, merged(formula(2 * q, k, v))) < torch.finfo(torch.float16).eps


def test_the_input_model_is_left_alone_and_patching_twice_does_not_stack():
    earlier = Mock()
    model = Patcher({"transformer_options": {KEY: earlier, "patches": {}}, "other": 1})
    options = patch(patch(model)).model_options
    assert model.model_options == {"transformer_options": {KEY: earlier, "patches": {}}, "other": 1}
    assert options["transformer_options"].pop(KEY).earlier is earlier
    assert options == {"transformer_options": {"patches": {}}, "other": 1}


def test_the_documented_line_makes_a_custom_node(tmp_path):
    file = tmp_path / "tunedops.py"
    file.write_text(comfyui.__doc__.splitlines()[-1].strip())
    module = runpy.run_path(file)
    (name, node), *others = module["NODE_CLASS_MAPPINGS"].items()
    assert not others
    assert module["NODE_DISPLAY_NAME_MAPPINGS"][name] == "Tuned Attention"
    assert (node.INPUT_TYPES(), node.RETURN_TYPES) == ({"required": {"model": ("MODEL",)}}, ("MODEL",))
