"""The ComfyUI node, driven the way ComfyUI drives it. `test_real_comfyui.py` runs it in ComfyUI itself."""

import math
import runpy
from types import SimpleNamespace
from unittest.mock import Mock

import pytest
import torch

import torch_tunedops as tt
from tests.integrations.checks import distance, only_our_kernels, served
from tests.optimization.watching import attention_calls
from torch_tunedops._settings import current
from torch_tunedops.arch import detection
from torch_tunedops.integrations import comfyui, comfyui_attention, comfyui_race
from torch_tunedops.tuning import timing
from torch_tunedops.tuning.selector import inside_search

KEY = "optimized_attention_override"
# The batch equals the heads, so that a mask read along the wrong one gives a wrong answer, not an error.
BATCH, HEADS, QUERIES, KEYS, DIM = 2, 2, 5, 7, 16


class Patcher:
    """A model whose clone shares its options, which is the worst that a node can meet."""

    def __init__(self, model_options):
        self.model_options = model_options

    def clone(self):
        return Patcher(self.model_options)


def patch(model, **widgets):
    node = comfyui.NODE_CLASS_MAPPINGS["TunedAttention"]
    (patched,) = getattr(node(), node.FUNCTION)(model=model, **widgets)
    return patched


def call(original, *args, earlier=None, precision="default", **kwargs):
    options = patch(
        Patcher({"transformer_options": {KEY: earlier} if earlier else {}}), precision=precision
    ).model_options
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
    assert served(calls)["flash_attn"] == 1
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
    with only_our_kernels() as calls, tt.settings(attention_precision="int8"):
        call(Mock(), *map(merged, operands(device, dim=64)), HEADS, precision="fp8", **demand)
    assert set(eight_bits(calls)) == {None}


def eight_bits(calls):
    return [next((x for x in ("fp8", "int8") if x in call.implementation), None) for call in calls]


@pytest.mark.parametrize("compiled", [False, True])
@pytest.mark.parametrize(
    ("widget", "setting", "used"), [("int8", "exact", "int8"), ("exact", "int8", None), ("default", "int8", "int8")]
)
def test_the_precision_widget_holds_for_its_model_alone(widget, setting, used, compiled, device):
    qkv = [x.repeat(1, 1, 1 if device == "cpu" else 1024, 1) for x in operands(device, dim=64)]
    override = patch(Patcher({}), precision=widget).model_options["transformer_options"][KEY]
    torch.compiler.reset()
    attend = torch.compile(override, backend="eager", fullgraph=True) if compiled else override
    with tt.settings(attention_precision=setting, tune="off" if device == "cpu" else "quick", native="never"):
        with tt.trace() as calls:
            out = attend(None, *map(merged, qkv), HEADS)
        assert current().attention_precision == setting
    assert eight_bits(x for x in calls if x.op == "flash_attn")[-1] == used
    assert distance(out, merged(formula(*qkv, scale=64**-0.5))) < 0.05


@pytest.mark.parametrize("compiled", [False, True])
@pytest.mark.parametrize(
    ("precision", "widget", "allowed", "used"),
    [("default", 0.05, True, 0.05), ("default", 0, True, 0.3), ("exact", 0, True, 0), ("fp8", 0.05, False, 0)],
)
def test_the_tolerance_widget_holds_for_its_model_alone(
    precision, widget, allowed, used, compiled, device, monkeypatch
):
    monkeypatch.setattr(comfyui_race, "run", lambda race: race.ours())
    override = patch(Patcher({}), precision=precision, attention_tolerance=widget).model_options["transformer_options"][
        KEY
    ]
    torch.compiler.reset()
    attend = torch.compile(override, backend="eager", fullgraph=True) if compiled else override
    with tt.settings(attention_tolerance=0.3), attention_calls("attention_tolerance") as calls:
        attend(None, *map(merged, operands(device)), HEADS, low_precision_attention=allowed)
    assert calls == [used]


def test_an_unknown_precision_or_tolerance_is_refused():
    with pytest.raises(ValueError, match="attention_tolerance must be a finite number"):
        patch(Patcher({}), attention_tolerance=-1)
    with pytest.raises(ValueError, match="precision must be one of"):
        patch(Patcher({}), precision="fp4")


class ComfyAttention(torch.nn.Module):
    """What a layer passes as `preferred_attention`. It has a function if the checkpoint names one."""

    def __init__(self, function):
        super().__init__()
        self.function = function


@pytest.mark.parametrize(
    ("loaded", "patched_in", "earlier", "overridden"),
    [(None, None, None, True), (abs, None, None, False), (None, abs, None, False), (abs, None, abs, True)],
)
def test_a_checkpoints_preferred_attention_is_kept(loaded, patched_in, earlier, overridden):
    model = Patcher({"transformer_options": {KEY: earlier} if earlier else {}})
    model.model, model.object_patches = torch.nn.Sequential(ComfyAttention(loaded)), {"0": ComfyAttention(patched_in)}
    override = patch(model).model_options["transformer_options"].get(KEY)
    assert isinstance(override, comfyui_attention.AttentionOverride) == overridden


def test_each_reason_for_handing_back_is_logged_once(caplog, monkeypatch, device):
    monkeypatch.setattr(comfyui_race, "_logged", set())
    q, k, v = map(merged, operands(device))
    with caplog.at_level("INFO", "torch_tunedops"):
        for _ in range(2):
            call(Mock(), q, k, v, HEADS, tau=1)
            call(Mock(), q, k, v, 3)
    assert ["tau" in x for x in caplog.messages] == [True, False]


@pytest.fixture
def race(monkeypatch, tmp_path):
    """Call the node as on a GPU, where ours takes 2 ms and ComfyUI's function as long as it is told."""
    monkeypatch.setattr(detection, "_INTERPRETING", False)
    monkeypatch.setattr(
        comfyui_attention, "detect", lambda device: SimpleNamespace(obstacle=None, is_interpreter=False)
    )
    monkeypatch.setattr(comfyui_race, "_logged", set())
    log = []

    def ours(self):
        log.append(("ours", inside_search()))
        return 2e-3

    def stopwatch(run, device):
        return SimpleNamespace(sample=lambda settle, measure: run())

    def race(seconds, name="attention_sage", **widgets):
        def theirs(*args, **kwargs):
            log.append(("theirs", inside_search()))
            if seconds is None:
                raise RuntimeError("no kernel for this GPU")
            return seconds

        theirs.__name__ = name
        log.clear()
        return call(theirs, *map(merged, operands("cpu")), HEADS, **widgets), list(log)

    monkeypatch.setattr(comfyui_attention._Call, "attend", ours)
    monkeypatch.setattr(timing, "stopwatch", stopwatch)
    comfyui_race.dispatcher.forget()
    with tt.settings(cache_dir=tmp_path):
        yield race
    comfyui_race.dispatcher.forget()


@pytest.mark.parametrize(("seconds", "winner"), [(1e-3, "theirs"), (4e-3, "ours")])
def test_the_faster_side_gets_the_call_also_in_a_later_process(race, caplog, seconds, winner):
    with caplog.at_level("INFO", "torch_tunedops"):
        result, log = race(seconds)
    assert result == min(seconds, 2e-3) and log[0] == ("ours", False) and ("theirs", True) in log
    assert ("attention_sage is as fast or faster" in caplog.text) == (winner == "theirs")
    comfyui_race.dispatcher.forget()
    assert race(seconds)[1] == [(winner, False)]


def test_each_of_comfyuis_functions_has_a_race_of_its_own(race):
    assert [race(1e-3)[0], race(4e-3, "attention_pytorch")[0], race(1e-3)[0]] == [1e-3, 2e-3, 1e-3]


def test_no_function_that_rounds_gets_a_call_that_must_be_exact(race):
    assert race(1e-3, precision="exact")[1] == [("ours", False)]
    assert race(1e-3, "attention_flash", precision="exact")[0] == 1e-3


def test_a_function_that_fails_loses(race):
    assert race(None)[0] == 2e-3


@pytest.mark.parametrize(("setting", "side"), [(dict(tune="off"), "ours"), (dict(native="always"), "theirs")])
def test_the_settings_can_rule_out_a_race(race, setting, side):
    with tt.settings(**setting):
        assert race(1e-3)[1] == [(side, False)]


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
    name, node = next(iter(module["NODE_CLASS_MAPPINGS"].items()))
    assert module["NODE_DISPLAY_NAME_MAPPINGS"][name] == "Tuned Attention"
    assert (node.INPUT_TYPES()["required"], node.RETURN_TYPES) == ({"model": ("MODEL",)}, ("MODEL",))
    assert node.INPUT_TYPES()["optional"]["precision"][0] == ["default", "exact", "fp8", "int8"]
