"""Tuned Optimize on stand-ins for ComfyUI's classes. `test_real_comfyui.py` runs it in ComfyUI itself."""

import copy
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import tests.optimization.conftest as fixtures
from tests.integrations.checks import distance, only_our_kernels, served
from torch_tunedops.integrations import comfyui, comfyui_fp8, comfyui_optimize

fresh, graphs, attention_only = fixtures.fresh, fixtures.graphs, fixtures.attention_only

KEY, WIDTH, E4M3 = "optimized_attention_override", 16, torch.float8_e4m3fn


def attention(q, k, v, heads):
    return F.scaled_dot_product_attention(q, k, v)


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.up, self.down = nn.Linear(WIDTH, WIDTH), nn.Linear(WIDTH, WIDTH)

    def forward(self, x, transformer_options):
        y, override = self.up(x), transformer_options.get(KEY)
        x += self.down(attention(y, y, y, 1) if override is None else override(attention, y, y, y, 1))
        return x


class Patcher:
    """Its clones share the model, and have options, wrappers and callbacks of their own."""

    def __init__(self, device="cpu", block=Block):
        torch.manual_seed(0)
        self.model, self.blocks = nn.Module(), nn.ModuleList([block(), block()]).to(device)
        self.model.diffusion_model, self.input = self.blocks, torch.randn(1, 5, WIDTH).to(device)
        self.model_options, self.hooks = {"transformer_options": {}}, {}

    def clone(self):
        clone = copy.copy(self)
        clone.model_options, clone.hooks = copy.deepcopy(self.model_options), dict(self.hooks)
        return clone

    def add_wrapper_with_key(self, kind, key, function):
        self.hooks[kind, key] = [*self.get_wrappers(kind, key), function]

    def remove_wrappers_with_key(self, kind, key):
        self.hooks.pop((kind, key), None)

    def get_wrappers(self, kind, key):
        return self.hooks.get((kind, key), [])

    add_callback_with_key, remove_callbacks_with_key = add_wrapper_with_key, remove_wrappers_with_key

    def sample(self, **options):
        def apply_model(x, transformer_options):
            for index, block in enumerate(self.blocks):
                x = block(x, transformer_options=transformer_options | {"block_index": index})
            return x

        apply_model.class_obj, options = self.model, self.model_options["transformer_options"] | options
        for callback in self.get_wrappers("on_pre_run", "tunedops"):
            callback(self)
        (wrapper,) = self.get_wrappers("apply_model", "tunedops") or [lambda call, *a, **k: call(*a, **k)]
        return wrapper(apply_model, self.input.clone(), transformer_options=options)


def optimize(model, **widgets):
    node = comfyui.NODE_CLASS_MAPPINGS["TunedOptimize"]
    (patched,) = getattr(node(), node.FUNCTION)(model=model, **widgets)
    return patched


def assert_same_on_our_kernels(tuned, plain, **options):
    with only_our_kernels() as calls:
        actual = tuned.sample(**options)
        expected = plain.sample()
    assert served(calls) == {"flash_attn": 2}
    assert distance(actual, expected) < 1e-3


def test_one_graph_serves_all_blocks_steps_weights_and_clones(graphs, attention_only, device):
    plain = Patcher(device)
    before = [set(vars(module)) for module in plain.model.modules()]
    for step in range(2):
        assert_same_on_our_kernels(optimize(optimize(plain)), plain, sigmas=step, patches_replace={"dit": [1]})
        plain.blocks[1].down.weight = nn.Parameter(torch.eye(WIDTH, device=device))  # As a LoRA is merged.
    assert len(graphs) == 1
    assert [set(vars(module)) for module in plain.model.modules()] == before


def test_a_block_that_cannot_be_one_graph_writes_to_its_input_once(graphs, attention_only, device):
    class Broken(Block):
        def forward(self, x, transformer_options):
            x += 1
            torch._dynamo.graph_break()
            return super().forward(x, transformer_options)

    plain = Patcher(device, Broken)
    with pytest.warns(RuntimeWarning, match="Broken runs eagerly"):
        assert_same_on_our_kernels(optimize(plain), plain)
    assert not graphs


class Packed(torch.Tensor):
    pass


def each(change):
    return lambda model: [change(block) for block in model.blocks]


LEFT = {
    "patched in each call": each(lambda block: setattr(block.up, "weight_function", [abs])),
    "offloaded": each(lambda block: block.up.register_buffer("part", torch.ones(1, device="meta"))),
    "hooked": each(lambda block: block.up.register_forward_hook(lambda *call: 2 * call[-1])),
    "quantised": each(lambda block: block.up.register_buffer("part", block.up.bias.as_subclass(Packed))),
    "replaced its forward": each(lambda block: setattr(block, "forward", lambda *a, f=block.forward, **k: f(*a, **k))),
    "the patch attn1": lambda model: model.model_options["transformer_options"].update(patches_replace={"attn1": [1]}),
    "overrides": lambda model: model.model_options["transformer_options"].update({KEY: lambda f, *a: f(*a)}),
    "another node compiles": lambda model: model.add_wrapper_with_key("apply_model", "torch.compile", abs),
    "no repeated blocks": lambda model: setattr(model.model, "diffusion_model", nn.Linear(1, 1)),
}


@pytest.mark.parametrize("reason", LEFT)
def test_what_it_cannot_compile_keeps_its_result_and_is_logged_once(reason, graphs, caplog, device):
    plain = Patcher(device)
    LEFT[reason](plain)
    tuned = optimize(plain)
    with caplog.at_level("INFO", "torch_tunedops"):
        for _ in range(2):
            assert_same_on_our_kernels(tuned, plain)
    assert not graphs
    assert sum(reason in message for message in caplog.messages) == 1


def test_a_deep_copy_of_the_samplers_options_copies_no_weights(device):
    plain = Patcher(device)
    tuned = optimize(plain)
    LEFT["hooked"](plain)
    tuned.sample()
    with mock.patch.object(nn.Parameter, "__deepcopy__", side_effect=AssertionError):
        copy.deepcopy(tuned.hooks)  # ComfyUI puts the wrappers and callbacks into the options that nodes are given.


class BasicTransformerBlock(Block):
    def forward(self, x, transformer_options):
        for patch in transformer_options.get("patches", {}).get("middle_patch", ()):
            x = patch(x)
        return super().forward(x * transformer_options.get("gain", 1), transformer_options)


BasicTransformerBlock.__module__ = "comfy.ldm.modules.attention"


def test_a_patch_that_is_added_inside_the_models_call_keeps_its_effect(graphs, device):
    plain = Patcher(device, BasicTransformerBlock)

    def add(block, args, kwargs):
        kwargs["transformer_options"]["patches"] = {"middle_patch": [torch.neg]}

    for block in plain.blocks:
        block.register_forward_pre_hook(add, with_kwargs=True)
    assert_same_on_our_kernels(optimize(plain), plain)
    assert not graphs


def test_another_nodes_code_in_a_unets_block_gets_all_options(graphs, attention_only, device):
    plain = Patcher(device, BasicTransformerBlock)  # Its `forward` is not from ComfyUI's module.
    plain.model_options["transformer_options"]["gain"] = -1
    assert_same_on_our_kernels(optimize(plain), plain)


def test_a_forward_that_another_node_installs_during_a_step_stays(graphs, attention_only, device):
    plain = Patcher(device)
    first, second = plain.blocks

    def install(*call):
        second.forward = lambda x, transformer_options: Block.forward(second, -x, transformer_options)
        handle.remove()

    handle = first.register_forward_hook(install)
    tuned = optimize(plain)
    assert distance(tuned.sample(), tuned.sample()) == 0


def test_the_last_node_can_turn_compiling_off(graphs, device):
    plain = Patcher(device)
    assert_same_on_our_kernels(optimize(optimize(plain), compile=False), plain)
    assert not graphs


def test_an_error_leaves_the_shared_blocks_as_they_were(device):
    plain = Patcher(device)
    LEFT["hooked"](plain)
    plain.input = plain.input[..., 1:]
    with pytest.raises(RuntimeError, match="cannot be multiplied"):
        optimize(plain).sample()
    assert not any("forward" in vars(block) for block in plain.blocks)


def test_without_a_gpu_it_returns_a_plain_clone(monkeypatch, caplog):
    monkeypatch.setattr(comfyui_optimize, "gpu_obstacle", lambda: "there is no GPU")
    tuned = optimize(plain := Patcher())
    assert tuned is not plain and (tuned.hooks, tuned.model_options) == ({}, plain.model_options)
    assert "changes nothing, because there is no GPU" in caplog.text


@pytest.mark.parametrize(
    ("arguments", "error", "text"),
    [
        (dict(precision="fp4"), ValueError, "precision must be"),
        (dict(compile="yes"), TypeError, "compile must be"),
        (dict(model=None), TypeError, "model must be a MODEL"),
        (dict(model=SimpleNamespace(model=nn.Module(), clone=None)), TypeError, "update ComfyUI"),
    ],
)
def test_bad_input_is_refused(arguments, error, text):
    with pytest.raises(error, match=text):
        optimize(**{"model": Patcher()} | arguments)


class Fp8Linear(nn.Linear):
    def forward(self, x):
        return F.linear(self.prepare(x), self.weight.to(x.dtype), self.bias)


@pytest.mark.parametrize(
    ("prepare", "rounds"),
    [(lambda x: x, False), (lambda x: (x * 8).to(E4M3).to(x.dtype) / 8, True), (lambda x: x.roll(1, -1), None)],
)
def test_an_fp8_linear_is_known_by_what_it_computes(prepare, rounds):
    torch.manual_seed(0)
    layer = Fp8Linear(WIDTH, WIDTH, dtype=torch.bfloat16)
    layer.prepare, layer.weight = prepare, nn.Parameter(layer.weight.to(E4M3))
    layer.input_scale = nn.Parameter(torch.tensor(1 / 8))
    plain = comfyui_fp8.Reader().read(layer, dict(layer.named_parameters()), torch.bfloat16)
    assert (plain and plain.rounds_input) is rounds
    x = torch.randn(2, 3, WIDTH).bfloat16()
    assert plain is None or distance(plain.linear(x), layer(x)) < 0.005
