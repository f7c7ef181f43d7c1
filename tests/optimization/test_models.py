"""`tt.optimize` on one model: what is compiled, how often, and whose attention it reaches."""

import copy
import inspect
import pickle
import threading

import diffusers.models.attention_processor
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

import torch_tunedops as tt
from tests.compiler import zoo
from tests.integrations import tiny_models
from tests.integrations.checks import distance, only_our_kernels, served
from tests.optimization.watching import attention_calls
from torch_tunedops._compat import compiler
from torch_tunedops.cli import models
from torch_tunedops.compiler import payoff
from torch_tunedops.optimization import graphs as graphs_module
from torch_tunedops.optimization.attention import attention_modules
from torch_tunedops.optimization.blocks import blocks_of


class Block(nn.Module):
    def __init__(self, width=32):
        super().__init__()
        self.into, self.out = nn.Linear(width, width), nn.Linear(width, width)

    def forward(self, x):
        heads = self.into(x)[:, None]
        return x + self.out(F.scaled_dot_product_attention(heads, heads, heads)[:, 0])


class Attending(nn.Module):
    def __init__(self):
        super().__init__()
        self.attn = diffusers.models.attention_processor.Attention(32, heads=1, dim_head=32)

    def forward(self, x):
        return self.attn(x)


class Stack(nn.Module):
    """It attends outside its blocks too."""

    def __init__(self):
        super().__init__()
        self.first, self.blocks = Block(), nn.Sequential(Block(), Block())

    def forward(self, x):
        return self.blocks(self.first(x))


def test_our_kernels_run_compiled_or_not_and_give_the_models_result(device, graphs, monkeypatch):
    monkeypatch.setattr(payoff, "LEAST_ELEMENTS", 0)
    for compile in (False, True):
        model, inputs = tiny_models.denoiser("wan", device, torch.float32)
        expected, keys = model(**inputs)[0], list(model.state_dict())
        assert tt.optimize(model, compile=compile) is model
        with only_our_kernels() as calls:
            assert distance(model(**inputs)[0], expected) < 1e-3
        assert served(calls)["flash_attn"] == 2
        assert (served(calls)["rope"], len(graphs)) == ((2, 1) if compile else (0, 0))
        assert list(model.state_dict()) == keys


def test_two_resolutions_compile_for_all(device, graphs, attention_only):
    denoiser = models.build("flux", device, tiny=True, dtype=torch.float32, blocks=2)
    tt.optimize(denoiser.model)
    counts = []
    for side in (4, 5, 3):
        denoiser.conditioning["img_ids"] = torch.zeros(side * side, 3, device=device)
        with attention_calls() as calls:
            denoiser.predict(torch.randn(1, side * side, 64, device=device), torch.tensor(500.0))
        assert calls == ["exact"] * 4
        counts.append(len(graphs))
    # A single-stream block gets slices from one of its kind, and whole tensors from the others.
    assert counts[0] == 3 and counts[1] == counts[2] <= 7


def test_blocks_are_found_with_or_without_a_declaration():
    def kinds(model):
        return {type(block).__name__ for block in blocks_of(model)}

    unet = tiny_models.denoiser("sdxl", "cpu", torch.float32)[0]
    controlnet = diffusers.ControlNetModel.from_unet(unet, conditioning_embedding_out_channels=(4,))
    assert kinds(unet) == kinds(controlnet) == {"BasicTransformerBlock", "ResnetBlock2D"}
    assert kinds(tiny_models.denoiser("sd3", "cpu", torch.float32)[0]) == {"JointTransformerBlock"}
    assert kinds(Stack()) == {"Block"}
    for model in (Block(), nn.Linear(2, 2), nn.Sequential(nn.Linear(2, 2), nn.ReLU(), nn.Linear(2, 2))):
        assert blocks_of(model) == [model]


def test_a_block_with_a_list_of_experts_is_compiled_with_its_attention():
    model = zoo.transformer("HiDreamImageTransformer2DModel", "cpu", torch.float32)[0]
    covered = {module for block in blocks_of(model) for module in block.modules()}
    assert covered >= set(attention_modules(model)) and model not in covered


@pytest.mark.parametrize("late", [False, True])
def test_a_hook_inside_one_block_runs_though_the_blocks_share_a_graph(device, graphs, attention_only, late):
    x, model = torch.randn(1, 4, 32, device=device), Stack().to(device)
    plain = copy.deepcopy(model)
    if late:
        tt.optimize(model)(x)
    hooks = [each.blocks[1].out.register_forward_hook(lambda _, args, y: -y) for each in (model, plain)]
    tt.optimize(model)
    for _ in range(2):
        with attention_calls() as calls:
            out = model(x)
        assert distance(out, plain(x)) < 1e-5 and calls == ["exact"] * 3 and len(graphs) == 1
        for hook in hooks:
            hook.remove()


def test_a_cache_around_attention_takes_no_graphs_and_keeps_our_attention(device, graphs, attention_only):
    model, inputs = tiny_models.denoiser("wan", device, torch.float32)
    model.enable_cache(diffusers.PyramidAttentionBroadcastConfig(spatial_attention_block_skip_range=2))
    with attention_calls() as calls, model.cache_context("cond", timestep=900):
        tt.optimize(model)(**inputs)
    assert calls == ["exact"] * 2 and not graphs
    model.disable_cache()
    model(**inputs)
    assert len(graphs) == 1


def test_each_model_has_its_own_precision_and_others_are_untouched(device, graphs):
    x, function = torch.randn(1, 4, 32, device=device), F.scaled_dot_product_attention
    rough, exact, eager, other = (Stack().to(device) for _ in range(4))
    tt.optimize(rough, precision="fp8")
    tt.optimize(exact)
    tt.optimize(eager, precision="int8", compile=False)
    for model, expected in [(rough, ["fp8"] * 3), (exact, ["exact"] * 3), (eager, ["int8"] * 3), (other, [])] * 2:
        with attention_calls() as calls:
            model(x)
        assert calls == expected
    assert len(graphs) == 2 and F.scaled_dot_product_attention is function


def test_another_thread_is_not_reached_while_the_model_runs(device):
    x, model, other = torch.randn(1, 4, 32, device=device), Stack().to(device), Stack().to(device)
    tt.optimize(model, precision="fp8", compile=False)

    def in_a_thread(function):
        (thread := threading.Thread(target=function, args=(x,))).start()
        thread.join()

    model.first.register_forward_hook(lambda *_: in_a_thread(other))
    with attention_calls() as calls:
        in_a_thread(torch.no_grad()(model))
    assert calls == ["fp8"] * 3


def test_the_precision_holds_under_the_patch_and_ends_with_an_exception(device):
    x, model = torch.randn(1, 4, 32, device=device), tt.optimize(Block().to(device), precision="fp8", compile=False)
    with attention_calls() as calls:
        with pytest.raises(RuntimeError, match="shapes cannot be multiplied"):
            model(x[..., :5])
        Block().to(device)(x)
        with tt.patch_sdpa():
            model(x)
            Block().to(device)(x)
    assert calls == ["fp8", "exact"]


def test_pytorchs_own_attention_layer_is_reached(device):
    layer, x = nn.TransformerEncoderLayer(32, 2, 32, batch_first=True).to(device).eval(), torch.randn(1, 4, 32)
    expected = layer(x := x.to(device))
    with attention_calls() as calls:
        assert distance(tt.optimize(layer, compile=False)(x), expected) < 1e-3
    assert calls == ["exact"]


def test_a_checkpoint_inside_the_model_takes_the_same_way_twice(device):
    class Saving(Block):
        def forward(self, x):
            return checkpoint(super().forward, x, use_reentrant=False)

    model, x = Saving().to(device), torch.randn(1, 4, 32, device=device, requires_grad=True)
    with torch.enable_grad():
        (expected,) = torch.autograd.grad(model(x).sum(), x)
        with only_our_kernels() as calls:
            (gradient,) = torch.autograd.grad(tt.optimize(model, compile=False)(x).sum(), x)
    assert distance(gradient, expected) < 1e-3 and served(calls).total() >= 2


def reloaded(model):
    """As with `compile`, a pickle holds the plain model."""
    return tt.optimize(pickle.loads(pickle.dumps(model)), precision="fp8")


@pytest.mark.parametrize("duplicate", [copy.deepcopy, reloaded])
def test_a_copy_is_optimized_and_has_its_own_weights(duplicate, device, graphs):
    model, x = tt.optimize(Stack().to(device), precision="fp8"), torch.randn(1, 4, 32, device=device)
    with attention_calls() as calls:
        expected, twin = model(x), duplicate(model)
        for weight in model.parameters():
            weight.zero_()
        assert torch.equal(twin(x), expected)
    assert calls == ["fp8"] * 6 and len(graphs) == 1
    assert list(inspect.signature(twin.forward).parameters) == ["x"]


def test_a_second_call_keeps_the_graphs_or_turns_them_off(device, graphs):
    model, x = Stack().to(device), torch.randn(1, 4, 32, device=device)
    with attention_calls() as calls:
        for _ in range(2):
            tt.optimize(model)(x)
        tt.optimize(model, precision="fp8", compile=False)(x)
    assert calls == ["exact"] * 6 + ["fp8"] * 3 and len(graphs) == 1


def test_a_lazy_module_is_compiled(device, graphs):
    assert tt.optimize(nn.LazyLinear(3).to(device))(torch.ones(2, device=device)).shape == (3,) and graphs


@pytest.mark.skipif(not hasattr(torch.jit, "script"), reason="this release has no TorchScript")
def test_a_scripted_module_is_left(device, caplog):
    x = torch.ones(2, device=device)
    assert tt.optimize(torch.jit.script(nn.Linear(2, 3).to(device)))(x).shape == (3,)
    assert "left as it was" in caplog.text


def test_a_graph_break_is_no_error(device, graphs):
    class Branching(Block):
        def forward(self, x):
            return super().forward(x if x.sum().item() > 0 else -x)

    model, x = Branching().to(device), torch.ones(1, 4, 32, device=device)
    expected = model(x)
    with attention_calls() as calls:
        assert distance(tt.optimize(model)(x), expected) < 1e-3
    assert calls == ["exact"] and graphs


def test_widths_and_states_do_not_use_up_one_limit(device, graphs, monkeypatch):
    monkeypatch.setattr(graphs_module, "RENEWALS", 0)
    with attention_calls(), torch._dynamo.config.patch(recompile_limit=1):
        for width in (8, 16):
            tt.optimize(Block(width).to(device))(torch.ones(1, 4, width, device=device))
        monkeypatch.setattr(graphs_module, "RENEWALS", 2)
        model = tt.optimize(Block().to(device))
        for length in (4, 5):
            model(torch.ones(1, length, 32, device=device))
    assert len(graphs) == 4


def test_a_failed_compile_warns_once_and_a_wrong_call_raises_as_ever(device, graphs, monkeypatch):
    model, x = tt.optimize(Block().to(device), precision="fp8"), torch.randn(1, 4, 32, device=device)
    with pytest.raises(RuntimeError, match=r"^(mm: )?mat1 and mat2"):
        model(x[..., :5])
    monkeypatch.setattr(compiler, "inductor", lambda *args, **kwargs: 1 / 0)
    with attention_calls() as calls, pytest.warns(RuntimeWarning, match="Block runs eagerly.*division") as warned:
        model(x), model(x)
    assert calls == ["fp8"] * 2 and len([x for x in warned if "eagerly" in str(x.message)]) == 1


def test_blocks_that_the_user_compiles_afterwards_share_one_graph(device):
    model, compiled = tt.optimize(nn.Sequential(*(Attending() for _ in range(3))).to(device), compile=False), []

    def backend(graph, inputs):
        compiled.append(graph)
        return graph.forward

    for block in model:
        block.compile(backend=backend, fullgraph=True)
    model(torch.randn(1, 4, 32, device=device))
    torch.compiler.reset()
    assert len(compiled) == 1


def test_the_users_own_compile_and_export_see_the_plain_model(device):
    model, x = Stack().to(device), torch.randn(1, 4, 32, device=device)
    expected = model(x)
    tt.optimize(model)
    assert distance(torch.compile(model, backend="eager", fullgraph=True)(x), expected) < 1e-6
    torch.compiler.reset()
    assert distance(torch.export.export(model, (x,)).module()(x), expected) < 1e-6
