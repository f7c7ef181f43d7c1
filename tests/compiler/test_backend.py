"""`torch.compile(backend="tuned")` itself, with Inductor behind it."""

import copy
import logging
from unittest import mock

import diffusers
import pytest
import torch
import torch.nn.functional as F
from torch._dynamo.exc import BackendCompilerFailed
from torch._dynamo.utils import counters
from torch._inductor.utils import fresh_cache
from torch.utils.checkpoint import checkpoint

import torch_tunedops as tt
from tests.compiler.harness import applied, assert_close, tensors
from tests.integrations.tiny_models import randomised
from torch_tunedops.compiler import backend
from torch_tunedops.ops.attention.op import FLASH_ATTN
from torch_tunedops.ops.attention.quantised.tunable import under

HALF = torch.finfo(torch.float16).eps
COVERS = ["layer_norm + scale + shift", "linear + gated gelu", "attention", "linear + gate + residual"]
OPS = ["layer_norm", "linear", "flash_attn", "linear"]


class Block(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.up, self.down = torch.nn.LayerNorm(32), torch.nn.Linear(32, 64), torch.nn.Linear(32, 32)
        self.drop, self.rescale = torch.nn.Dropout(0.0), 1.0

    def forward(self, x, g):
        value, gate = self.up(self.norm(x) * (1 + g) + g).chunk(2, -1)
        heads = (value * F.gelu(gate)).unflatten(-1, (2, 16)).transpose(1, 2)
        mixed = F.scaled_dot_product_attention(heads, heads, heads).transpose(1, 2).flatten(2)
        return x + g * (self.drop(self.down(mixed)) / self.rescale)


def activated(x, w):
    return F.gelu(F.linear(x, w))


@pytest.fixture(autouse=True)
def fresh():
    torch.compiler.reset()
    counters.clear()
    with tt.settings(tune="off"):
        yield


@pytest.fixture
def block(device):
    return randomised(Block(), device, torch.float16)


@pytest.fixture
def args(device):
    return tensors(device, (2, 5, 32), (2, 1, 32), dtype=torch.float16)


def tuned(model, dynamic=None, **options):
    return torch.compile(
        model, backend="tuned", fullgraph=True, dynamic=dynamic, options={"force_rewrites": True, **options}
    )


def assert_accurate(got, model, args):
    exact = copy.deepcopy(model).double()(*(x.double() for x in args))
    plain = model(*args)
    assert (got.dtype, got.stride()) == (plain.dtype, plain.stride())
    assert (got - exact).norm() <= 2 * (plain - exact).norm()


def ran(model, compiled, args):
    """Check the result, and return the ops that ran on our kernels."""
    with tt.settings(native="never"), tt.trace() as calls:
        assert_accurate(compiled(*args), model, args)
    return [call.op for call in calls]


def test_decisions_name_their_modules_and_are_logged(block, args, caplog):
    with tt.rewrites() as decisions, caplog.at_level(logging.DEBUG, "torch_tunedops"):
        assert ran(block, tuned(block), args) == OPS
    assert applied(decisions) == COVERS
    assert [decisions[index].where for index in (0, 1, 3)] == ["norm", "up", "down"]
    assert decisions[2].where.startswith(__file__)
    assert "down: linear applied: linear + gate + residual" in caplog.messages


def test_one_dynamic_graph_serves_every_size_and_is_guarded_on_floats(block, device):
    compiled = tuned(block, dynamic=True)
    with tt.rewrites() as decisions:
        for batch, length in [(3, 5), (4, 9), (5, 70)]:
            args = tensors(device, (batch, length, 32), (batch, 1, 32), dtype=torch.float16)
            assert ran(block, compiled, args) == OPS
    assert applied(decisions) == COVERS
    block.rescale = 2.0
    assert ran(block, compiled, args) == OPS[:3]


def test_one_rewrite_can_be_turned_off(block, args):
    with tt.rewrites() as decisions:
        assert ran(block, tuned(block, skip_rewrites="attention"), args) == ["layer_norm", "linear", "linear"]
    assert [(x.rewrite, x.reason) for x in decisions if not x.applied] == [("attention", "skip_rewrites turns it off")]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (dict(options={"skip_rewrites": ["attn"]}), "'attn', but the rewrites are .*attention"),
        (dict(options={"skip_rewrites": 3}), "skip_rewrites must be"),
        (dict(options={"force_rewrites": "yes"}), "force_rewrites must be"),
        (dict(options={"no_such_option": True}), "Unexpected optimization option no_such_option"),
        (dict(mode="fastest"), "Unrecognized mode=fastest"),
    ],
)
def test_bad_options_are_named(arguments, message, block, args):
    with pytest.raises(BackendCompilerFailed, match=message):
        torch.compile(block, backend="tuned", **arguments)(*args)


@pytest.mark.parametrize(
    ("arguments", "wanted"),
    [
        (dict(mode="max-autotune"), {"max_autotune": True, "triton.cudagraphs": True}),
        (
            dict(options={"mode": "reduce-overhead", "epilogue-fusion": False}),
            {"triton.cudagraphs": True, "epilogue_fusion": False},
        ),
    ],
)
def test_modes_and_options_reach_inductor(arguments, wanted, block, args, monkeypatch):
    seen = {}

    def compile_fx(module, inputs, config_patches, **others):
        seen.update(config_patches)
        return module.forward

    monkeypatch.setattr("torch._inductor.compile_fx.compile_fx", compile_fx)
    torch.compile(block, backend="tuned", **arguments)(*args)
    assert wanted.items() <= seen.items()


def test_the_off_switch_works_before_and_after_compiling(block, args):
    compiled = tuned(block)
    with tt.settings(native="always"), tt.rewrites() as decisions, tt.trace() as calls:
        assert_accurate(compiled(*args), block, args)
    assert not calls and not applied(decisions)
    assert ran(block, compiled, args) == OPS
    with tt.settings(native="always"), tt.trace() as calls:
        assert_accurate(compiled(*args), block, args)
    assert all(call.implementation == "native" for call in calls)


@pytest.mark.parametrize(("mode", "graphs"), [("default", 1), ("reduce-overhead", 4)])
def test_each_precision_and_the_off_switch_have_cuda_graphs_of_their_own(mode, graphs, block, args, monkeypatch):
    served = []

    def compile_fx(module, *_, **__):
        return lambda *inputs: served.append(module) or module.forward(*inputs)

    monkeypatch.setattr("torch._inductor.compile_fx.compile_fx", compile_fx)
    compiled = tuned(block, mode=mode)
    for values in 2 * [{"attention_precision": "fp8"}, {}, {"attention_tolerance": 0.1}, {"native": "always"}]:
        with tt.settings(**values):
            compiled(*args)
    assert len(set(served)) == graphs and served[:4] == served[4:]


def test_a_concatenation_is_split_through_inductor(device):
    def joined(x, y, w):
        return F.linear(torch.cat([x.sin(), y.t()], -1), w)

    args = tensors(device, (5, 64), (8, 5), (16, 72), dtype=torch.float16)
    with tt.rewrites() as decisions, tt.settings(native="never"), tt.trace() as calls:
        assert_close(tuned(joined)(*args), joined(*args), HALF)
    assert applied(decisions) == ["cat + linear"] and [call.op for call in calls] == ["linear"]


def test_compile_caches_serve_only_the_same_source_and_choices(block, args, monkeypatch):
    def hits(**options):
        torch.compiler.reset()
        counters.clear()
        ops = ran(block, tuned(block, **options), args)
        return counters["aot_autograd"]["autograd_cache_hit"] + counters["inductor"]["fxgraph_cache_hit"], ops

    with fresh_cache():
        assert hits() == (0, OPS)
        assert hits() == (2, OPS)
        assert hits(skip_rewrites=["attention"]) == (0, ["layer_norm", "linear", "linear"])
        monkeypatch.setattr(backend, "source_digest", lambda: "another release")
        assert hits() == (0, OPS)


def test_training_under_autocast_and_checkpointing(device):
    block = randomised(Block(), device, torch.float32).requires_grad_()
    x, g = (tensor.requires_grad_() for tensor in tensors(device, (2, 5, 32), (2, 1, 32)))
    leaves = [x, g, *block.parameters()]

    def forward(x, g):
        return checkpoint(block, x, g, use_reentrant=False)

    def gradients(function, autocast=True):
        with torch.autocast(device, torch.float16, enabled=autocast):
            out = function(x, g)
        return out, *torch.autograd.grad(out.square().sum(), leaves)

    with tt.settings(native="never"), tt.rewrites() as decisions, tt.trace() as calls:
        got = gradients(tuned(forward, skip_rewrites="attention"))  # Its gradients are PyTorch's.
    assert applied(decisions) == [covers for covers in COVERS if covers != "attention"]
    assert {"linear", "layer_norm", "layer_norm_backward"} <= {call.op for call in calls}
    for ours, theirs, exact in zip(got, gradients(forward), gradients(forward, autocast=False), strict=True):
        assert ours.dtype == theirs.dtype
        assert (ours - exact).norm() <= 2 * (theirs - exact).norm() + HALF * exact.norm()


def test_a_compiled_block_trains_inside_a_checkpoint_and_its_shift_may_be_updated(device):
    def block(x, h, w):
        return F.gelu(F.linear(F.layer_norm(x, (32,)) + h, w))

    leaves = [tensor.requires_grad_() for tensor in tensors(device, (5, 32), (5, 32), (32, 32))]

    def gradients(function):
        x, h, w = leaves
        h = checkpoint(function, x, h, w, use_reentrant=False) * 2
        h += function(x, h, w)
        return torch.autograd.grad(h.square().sum(), leaves)

    with tt.rewrites() as decisions:
        got = gradients(tuned(block))
    assert applied(decisions) == ["layer_norm + shift", "linear + gelu"]
    for ours, theirs in zip(got, gradients(block), strict=True):
        assert_close(ours, theirs, torch.finfo(torch.float32).eps)


@pytest.mark.parametrize("way", ["option", "config"])  # The environment variable sets the config as torch is imported.
def test_emulate_precision_casts_keeps_pytorchs_rounding(way, block, args, monkeypatch):
    monkeypatch.setattr("torch._inductor.compile_fx.compile_fx", lambda module, *_, **__: module.forward)
    setting = {"emulate_precision_casts": True}
    with torch._inductor.config.patch(setting if way == "config" else {}), tt.rewrites() as decisions:
        tuned(block, **(setting if way == "option" else {}))(*args)
    assert applied(decisions) == ["layer_norm", "attention"]


def test_a_function_compiles_ahead_of_time(device, tmp_path):
    args = tuple(tensors(device, (5, 32), (32, 32)))
    with torch._dynamo.config.patch(enable_aot_compile=True), tt.settings(native="never"):
        tuned(activated).aot_compile((args, {})).save_compiled_function(str(tmp_path / "saved"))
        with (tmp_path / "saved").open("rb") as file, tt.trace() as calls:
            got = torch.compiler.load_compiled_function(file)(*args)
    assert [call.op for call in calls] == ["linear"]
    assert_close(got, activated(*args), torch.finfo(torch.float32).eps)


def test_repeated_blocks_share_one_graph(args, device):
    class Stack(diffusers.ModelMixin):
        _repeated_blocks = ("Block",)

        def __init__(self):
            super().__init__()
            self.first, self.second = Block(), Block()

        def forward(self, x, g):
            return self.second(self.first(x, g), g)

    plain, model = (randomised(Stack(), device, torch.float16) for _ in range(2))
    model.compile_repeated_blocks(backend="tuned", fullgraph=True, options={"force_rewrites": True})
    with tt.rewrites() as decisions:
        assert ran(plain, model, args) == 2 * OPS
    assert applied(decisions) == COVERS


@pytest.mark.gpu
@pytest.mark.parametrize("tune", ["off", "quick"])
def test_cuda_graphs_replay_our_kernels_on_new_inputs(tune, block, args):
    compiled = tuned(block, mode="reduce-overhead")
    with tt.settings(tune=tune, native="never"), torch.no_grad():
        for step in range(4):
            x = args[0] + step
            with tt.trace() as calls:
                assert_accurate(compiled(x, args[1]), block, (x, args[1]))
            assert [call.op for call in calls] == (OPS if step < 2 else [])
    assert not counters["inductor"]["cudagraph_skips"]


@pytest.mark.gpu
def test_an_exact_call_never_replays_a_capture_in_8_bits(device):
    def attention(q, k, v):
        return F.scaled_dot_product_attention(q, k, v)

    args = tensors(device, *[(1, 24, 8192, 128)] * 3, dtype=torch.bfloat16)
    compiled, wanted = tuned(attention, mode="reduce-overhead"), {}
    for precision in ("fp8", "exact"):
        with tt.settings(attention_precision=precision, tune="quick"):
            wanted[precision] = torch.ops.tuned.flash_attn(*args)
    if torch.equal(*wanted.values()):
        pytest.skip("8 bits do not win on this GPU")
    for precision in 3 * ["fp8"] + 3 * ["exact"] + ["fp8", "exact"]:
        with tt.settings(attention_precision=precision, tune="quick"), torch.no_grad():
            assert torch.equal(compiled(*args), wanted[precision]), precision
    assert not counters["inductor"]["cudagraph_skips"]


@pytest.mark.parametrize(("option", "setting"), [("int8", "exact"), ("exact", "int8")])
def test_attention_precision_holds_for_one_model_alone(device, option, setting):
    (x,) = tensors(device, (1, 2, 130, 64), dtype=torch.float16)

    def attend(x):
        return F.scaled_dot_product_attention(x, x, x)

    def precision_of(compiled):
        with mock.patch("torch_tunedops.ops.attention.op.under", wraps=under) as asked:
            FLASH_ATTN.dispatcher.forget()
            compiled(x)
        return asked.call_args.args[0]

    one, other = tuned(attend, attention_precision=option), tuned(attend)
    with tt.settings(attention_precision=setting):
        assert [precision_of(model) for model in (one, other, one)] == [option, setting, option]


def test_a_bad_attention_precision_is_refused(block, args):
    with pytest.raises(BackendCompilerFailed, match="attention_precision must be one of 'exact', 'int8', 'fp8'"):
        tuned(block, attention_precision="fp4")(*args)
