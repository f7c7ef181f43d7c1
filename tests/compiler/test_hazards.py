"""Programs in which a careless fusion would change the result."""

import pytest
import torch
import torch.nn.functional as F
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.testing._internal.two_tensor import TwoTensor
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts

import torch_tunedops as tt
from tests.compiler.harness import applied, assert_close, check, declined, rewritten, run_beside, tensors
from torch_tunedops.compiler import rewrite
from torch_tunedops.compiler.values import example

WRITES = {
    "method": lambda x: x.mul_(2),
    "operator": lambda x: x.__iadd__(1),
    "assignment": lambda x: x.__setitem__(0, 3.0),
    "view": lambda x: x[1:].t().zero_(),
    "out": lambda x: torch.neg(x, out=x),
    "flag": lambda x: F.relu(x, True),
    "op": lambda x: torch.ops.aten.mul_.Scalar(x, 2),
    "foreach": lambda x: torch._foreach_mul_([x], 2.0),
}


@pytest.fixture
def args(device):
    return tensors(device, (5, 16), (16, 16), (5, 16))


@pytest.mark.parametrize("write", WRITES)
def test_a_product_does_not_move_past_a_write_to_its_input(write, args):
    def block(x, w, r):
        x = x + 1e-3
        y = F.gelu(F.linear(x, w))
        WRITES[write](x)
        return y + r, x

    check(block, args, ["linear + gelu"])


def test_inputs_that_overlap_only_in_a_later_call(args):
    def block(x, w, r):
        y = F.linear(x, w)
        r.mul_(2)
        return F.gelu(y)

    compiled, decisions = rewritten(block)
    run_beside(block, compiled, args)
    assert not applied(decisions) and "changed in place" in declined(decisions)


def test_a_write_elsewhere_is_no_obstacle(args):
    def block(x, w, r):
        y, other = F.linear(x, w), r + 1
        other.mul_(2)
        return y + other

    check(block, args, ["linear + residual"])


def test_a_cast_is_not_looked_through_once_either_side_is_written(device):
    def cast_written(x):
        wide = x.float()
        wide[0].mul_(x[1])
        return F.layer_norm(wide, (16,))

    def source_written(x):
        wide = x.float()
        x[0].mul_(x[1])
        return F.layer_norm(wide, (16,)).half()

    args = tensors(device, (5, 16), dtype=torch.float16)
    check(cast_written, args, ["layer_norm"])
    check(source_written, args, [])


def test_a_shape_changed_in_place_is_left_alone(args):
    def block(x, w, r):
        y = F.gelu(F.linear(x, w))
        return y.t_()

    assert "changed in place" in declined(check(block, args, []))


def test_dropout_in_training_is_not_skipped(args):
    compiled, decisions = rewritten(lambda x, w, r: F.dropout(F.linear(x, w), 1.0, True) + r)
    assert torch.equal(compiled(*args), args[2]) and not applied(decisions)


def test_a_product_does_not_leave_no_grad(args):
    def block(x, w, r):
        with torch.no_grad():
            y = F.linear(x, w)
        return y + r

    compiled, decisions = rewritten(block)
    x, w, r = (tensor.requires_grad_() for tensor in args)
    compiled(x, w, r).sum().backward()
    assert x.grad is None and r.grad is not None and "`with` block" in declined(decisions)


def test_autocast_inside_the_graph_is_followed(args, device):
    def block(x, w, r):
        with torch.autocast(device, torch.float16):
            inside, leaving = F.gelu(F.linear(x, w)), F.linear(x, w)
            with torch.autocast(device, enabled=False):
                exact = F.silu(F.linear(x, w))
            return inside, exact, r + F.linear(x, w), leaving

    def and_then(x, w, r):
        *rest, leaving = block(x, w, r)
        return *rest, leaving + r

    check(and_then, args, ["linear + gelu", "linear + silu", "linear + residual"])


def test_attention_keeps_every_argument(device):
    def block(q, k, v, mask):
        masked = F.scaled_dot_product_attention(query=q, key=k, value=v, attn_mask=mask, scale=0.7, enable_gqa=True)
        return masked, F.scaled_dot_product_attention(q, q, q, None, 0.0, True)

    args = tensors(device, (1, 4, 5, 16), (1, 2, 8, 16), (1, 2, 8, 16), (5, 8), dtype=torch.float16)
    check(block, args, ["attention", "attention"])


def test_attention_that_is_pinned_to_the_math_backend_stays(device):
    def block(q):
        with sdpa_kernel(SDPBackend.MATH):
            pinned = F.scaled_dot_product_attention(q, q, q)
        return pinned, F.scaled_dot_product_attention(q, q, q)

    decisions = check(block, tensors(device, (1, 2, 5, 16), dtype=torch.float16), ["attention"])
    assert "math backend" in decisions[0].reason


def mlp(x, w):
    return F.gelu(F.linear(F.layer_norm(x, (16,)), w))


def test_a_checkpointed_body_is_rewritten_and_trains(args):
    def block(x, w):
        return checkpoint(mlp, x, w, use_reentrant=False).square().sum()

    compiled, decisions = rewritten(block)
    args = [tensor.requires_grad_() for tensor in args[:2]]
    with tt.settings(tune="off", native="never"), tt.trace() as calls:
        got = torch.autograd.grad(compiled(*args), args)
    for a, b in zip(got, torch.autograd.grad(block(*args), args), strict=True):
        assert_close(a, b, torch.finfo(torch.float32).eps)
    assert applied(decisions) == ["layer_norm", "linear + gelu"]
    assert "layer_norm_backward" in [call.op for call in calls]


def test_both_branches_of_a_cond_are_rewritten(args):
    def block(x, w, r):
        return torch.cond(x.sum() > 0, lambda: F.gelu(F.linear(x, w)), lambda: F.linear(x, w) + r)

    check(block, args, ["linear + gelu", "linear + residual"])


def test_selective_checkpointing_and_transforms_are_left_alone(args):
    def contexts():
        return create_selective_checkpoint_contexts([torch.ops.aten.mm.default])

    def selective(x, w):
        return checkpoint(mlp, x, w, use_reentrant=False, context_fn=contexts)

    assert "selective" in declined(check(selective, args[:2], []))
    assert "transform" in declined(check(lambda x, w: torch.vmap(mlp, (0, None))(x, w), args[:2], []))


def test_a_transform_keeps_only_its_own_calls_from_being_rewritten(args):
    def block(x, w):
        return mlp(torch.vmap(lambda row: mlp(row, w).add_(1))(x), w)

    assert "transform" in declined(check(block, args[:2], ["layer_norm", "linear + gelu"]))


def test_no_operand_is_kept_for_backward_that_is_written_later(args):
    def block(x, w):
        x = x.half()
        x += F.linear(F.layer_norm(x.float(), (16,)).half(), w.half())
        return x.square().sum()

    compiled, decisions = rewritten(block)
    args = [tensor.requires_grad_() for tensor in args[:2]]
    for a, b in zip(*(torch.autograd.grad(f(*args), args) for f in (compiled, block)), strict=True):
        assert_close(a, b, torch.finfo(torch.float16).eps)
    assert "backward pass" in declined(decisions)


def test_a_cast_after_a_with_block_does_not_spoil_the_chain_inside(args, device):
    def block(x, w):
        with torch.autocast(device, enabled=False):
            y = F.gelu(F.linear(x, w))
        return y.to(x.dtype)

    check(block, args[:2], ["linear + gelu"])


def test_a_fault_in_a_rewrite_leaves_the_graph_as_it_was(args, monkeypatch):
    monkeypatch.setattr("torch_tunedops.compiler.rewrites.linear.epilogues", lambda graph, node: 1 / 0)
    assert "ZeroDivisionError" in declined(check(mlp, args[:2], ["layer_norm"]))


def test_tensor_subclasses_are_left_alone(args):
    x, w, _ = args
    compiled, decisions = rewritten(mlp)
    assert torch.equal(compiled(TwoTensor(x, 2 * x), w).a, mlp(x, w))
    assert not applied(decisions) and "subclass" in declined(decisions)


def rejoined(y):
    return torch.cat([y[:, :3], y[:, 3:]], 1)


@pytest.mark.parametrize("view", [lambda x: x, lambda x: x[1:].t()])
def test_slices_that_leave_the_graph_are_not_rejoined(view, args):
    assert "tensor of its own" in declined(check(lambda x: view(rejoined(x * 2)), args[:1], []))


def test_slices_that_a_backward_pass_may_keep_are_not_rejoined(args):
    compiled, decisions = rewritten(lambda x, r: rejoined(x) * r)
    compiled(args[0], args[2].requires_grad_())
    assert not applied(decisions) and "backward pass" in declined(decisions)


def test_a_result_stays_a_view_of_a_step_that_is_returned_too(args):
    def block(x, table):
        pairs = torch.view_as_real(torch.view_as_complex(x.unflatten(-1, (8, 2))) * table)
        return pairs, pairs.flatten(-2)

    compiled, decisions = rewritten(block)
    pairs, flat = compiled(args[0], torch.view_as_complex(args[2].unflatten(-1, (8, 2))).clone())
    flat.zero_()
    assert not pairs.any() and "shares its memory" in declined(decisions)


UNSAVED = {
    "shift": (lambda x, h: F.layer_norm(x, (16,)) + h, True),
    "scale": (lambda x, h: F.layer_norm(x, (16,)) * (1 + h), False),
    "cast": (lambda x, h: F.layer_norm(h.float(), (16,)).half() + x, False),
    "cast gate": (lambda x, h: (F.linear(x, x.new_ones(16, 16)).float() * h.float()).half(), False),
    "residual": (lambda x, h: F.linear(x, x.new_ones(16, 16)) + h, True),
    "rotated": (lambda x, h: h * x.detach() + torch.cat([-h[:, 8:], h[:, :8]], -1) * x.detach(), True),
}


@pytest.mark.parametrize("name", UNSAVED)
def test_the_caller_may_write_to_what_pytorch_does_not_keep_for_backward(name, device):
    block, fused = UNSAVED[name]
    leaves = [x.requires_grad_() for x in tensors(device, (5, 16), (5, 16), dtype=torch.float16)]

    def gradients(function):
        h = leaves[1] * 2
        h += function(leaves[0], h)
        return torch.autograd.grad(h.square().sum(), leaves, materialize_grads=True)

    compiled, decisions = rewritten(block)
    with tt.settings(tune="off", native="never"):
        for a, b in zip(gradients(compiled), gradients(block), strict=True):
            assert_close(a, b, torch.finfo(torch.float16).eps)
    assert applied(decisions) or not fused


def test_the_callers_hooks_see_no_fake_tensor(args):
    seen = []
    compiled, decisions = rewritten(mlp)
    with torch.autograd.graph.saved_tensors_hooks(lambda x: seen.append(type(x)), lambda x: x), tt.settings(tune="off"):
        compiled(*(x.requires_grad_() for x in args[:2]))
    assert set(seen) == {torch.Tensor} and applied(decisions) == ["layer_norm", "linear + gelu"]


@pytest.mark.parametrize(
    ("dtype", "expected"),
    [(torch.bfloat16, ["layer_norm"]), (torch.float32, ["layer_norm + shift", "linear + gelu"])],
)
def test_steps_whose_rounding_is_to_be_kept_are_not_fused(dtype, expected, args):
    def block(x, w, r):
        return F.gelu(F.linear(F.layer_norm(x.float(), (16,)).to(dtype) + r, w))

    check(block, [x.to(dtype) for x in args], expected, keep_rounding=True)


def test_attention_gets_a_mask_whose_keys_lie_apart_in_one_copy_without_its_repeats(device):
    def attend(x, bias, keep):
        dense, padding = bias.permute(2, 0, 1).expand(2, -1, -1, -1), keep.T[:, None, None].expand(-1, 2, 8, -1)
        for mask in (dense, dense, padding):
            x = F.scaled_dot_product_attention(x, x + 1, x - 1, mask)
        bias.mul_(2)
        return F.scaled_dot_product_attention(x, x + 1, x - 1, dense)

    def backend(module, inputs):
        rewrite(module)
        masks.extend(node.args[3] for node in module.graph.nodes if node.target is torch.ops.tuned.flash_attn.default)
        return module.forward

    masks, args = [], tensors(device, (2, 2, 8, 16), (8, 8, 2), (8, 2))
    assert run_beside(attend, torch.compile(attend, backend=backend), args) == 4 * ["flash_attn"]
    first, second, padding, last = masks
    assert first is second and last is not first
    assert example(first).shape == (1, 2, 8, 8) and example(first).is_contiguous()
    assert example(padding).stride() == (1, 0, 0, 2)
