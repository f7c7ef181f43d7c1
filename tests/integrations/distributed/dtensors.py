"""The ops on DTensors over two ranks. An odd size makes uneven shards."""

import pytest
import torch
import torch.distributed as dist
import torch.distributed._functional_collectives as collectives
import torch.nn.functional as F
from torch.distributed.tensor import DeviceMesh, DTensor, Partial, Replicate, Shard, distribute_tensor
from torch.distributed.tensor.debug import CommDebugMode
from torch.distributed.tensor.experimental import context_parallel, implicit_replication
from torch.distributed.tensor.experimental._attention import context_parallel_unshard
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.flop_counter import FlopCounterMode

import torch_tunedops as tt
from tests.integrations.distributed.sharded import distribute, mesh_of, spread, verify
from tests.ops.attention.oracle import assert_right
from tests.ops.attention.sparse.calls import sparse_call
from tests.ops.samples import SAMPLES, Sample, assert_near, kernels

tuned = torch.ops.tuned
S0, S1, S2, R, P = Shard(0), Shard(1), Shard(2), Replicate(), Partial()


def attention(batch=1, heads=2, kv_heads=None, **rest):
    key = (batch, kv_heads or heads, 6, 16)
    return Sample.of("flash_attn", query=(batch, heads, 5, 16), key=key, value=key, enable_gqa=bool(kv_heads), **rest)


def all_on(placement):
    return dict(query=placement, key=placement, value=placement)


def patched(*args):
    return F.scaled_dot_product_attention(*args)


def linear(**rest):
    return Sample.of("linear", input=(2, 5, 9), weight=(6, 9), bias=(6,), **rest)


def check_attention_on_batch_and_heads():
    verify(attention(3, 1, attn_mask=(3, 1, 1, 6)), S0, **all_on(S0))
    verify(attention(1, 3, is_causal=True), S1, **all_on(S1))
    verify(attention(attn_mask=(2, 5, 6)), S1, **all_on(S1), attn_mask=S0)
    verify(attention(attn_mask=(1, 1, 5, 6)), S1, **all_on(S1))


def check_grouped_heads():
    verify(attention(1, 4, 2), S1, **all_on(S1))
    verify(attention(1, 3, 1), S1, query=S1)
    # Three query heads and two key heads on one rank would pair up wrongly.
    verify(attention(1, 6, 3), None, None, **all_on(S1))


def check_attention_on_the_sequence():
    verify(attention(1, 1, attn_mask=(5, 6)), S2, query=S2)
    verify(attention(1, 1), S2, 2, **all_on(S2))
    verify(attention(1, 1, is_causal=True), R, 1, query=S2)


def check_a_block_mask_for_each_head():
    call = sparse_call(70, 70, 64, lead=(1, 2), dim=16)
    tensors = [distribute_tensor(x, mesh_of(), [S1]) for x in (*call.unmasked[:3], call.mask)]
    with tt.trace() as calls, CommDebugMode() as communication:
        out = tuned.block_sparse_attn(*tensors, block_size=64)
    assert_right(out.full_tensor(), call.dense)
    assert (out.placements, communication.get_total_counts(), kernels(calls)) == ((S1,), 0, ["block_sparse_attn"])


def check_the_patched_function():
    with tt.patch_sdpa():
        verify(attention(), S1, function=patched, **all_on(S1))
        q, k, v = attention().tensors()
        with tt.trace() as calls:
            out = patched(collectives.all_reduce(q / 2, "sum", dist.group.WORLD), k, v)
    assert_near(out, attention().exact(q, k, v), q.dtype)
    assert kernels(calls) == ["flash_attn"]


def check_pytorchs_context_parallel_keeps_its_calls():
    """Its ring needs a GPU. Here PyTorch's math kernel serves the sharded call."""
    sample = Sample.of("flash_attn", query=(1, 2, 8, 16), key=(1, 2, 8, 16), value=(1, 2, 8, 16))
    tensors, exact = sample.tensors(), sample.exact(*sample.tensors())
    with tt.patch_sdpa(), sdpa_kernel(SDPBackend.MATH), tt.trace() as calls:
        with context_parallel(mesh_of(), buffers=tensors, buffer_seq_dims=[2] * 3):
            by_op = tuned.flash_attn(*(DTensor.from_local(x, mesh_of(), [S2]) for x in tensors))
            results = [patched(*tensors), by_op.redistribute(placements=[S2]).to_local()]
        assert F.scaled_dot_product_attention is tt.scaled_dot_product_attention
    assert [call.implementation for call in calls] == ["native"] * 2
    assert "context parallelism" in calls[0].reason
    assert_near(context_parallel_unshard(mesh_of(), results[1:], [2])[0], exact, sample.dtype)
    assert torch.equal(results[0], by_op.to_local())


def check_column_parallel_linear():
    verify(linear(activation="gelu", gate=(2, 1, 6), residual=(5, 1)), S2, weight=S0, bias=S0)
    verify(SAMPLES["linear"], S1, input=S1, residual=S0)
    verify(linear(activation="swiglu"), None, None, weight=S0, bias=S0)


def check_row_parallel_linear():
    row = dict(input=S2, weight=S1)
    verify(linear(), P, **row)
    verify(linear(activation="swiglu"), None, 1, **row)
    sample = linear(gate=(2, 1, 6), residual=(2, 5, 6))
    verify(sample, S1, 1, ops=["linear", "gated_residual"], **row, residual=S1)
    verify(linear(residual=(2, 5, 6)), R, 1, **row, residual=R, bias=R)
    verify(linear(), P, input=P)
    verify(linear(activation="silu"), None, 1, input=P)


def check_a_tensor_parallel_mlp_has_one_collective_each_way():
    x, up, down = Sample.of("linear", x=(5, 8), up=(6, 8), down=(8, 6)).tensors()
    x, up, down = (spread(x, mesh_of(), [p]).requires_grad_() for x, p in [(x, R), (up, S0), (down, S1)])
    with tt.trace() as calls, tt.settings(native="never"), CommDebugMode() as communication:
        out = tuned.linear(tuned.linear(x, up, activation="gelu"), down).redistribute(placements=[R])
        out.backward(torch.ones_like(out))
        x.grad.full_tensor()
    assert communication.get_total_counts() == 2
    assert (up.grad.placements, down.grad.placements) == ((S0,), (S1,))
    assert sorted(kernels(calls)) == ["linear"] * 2 + ["linear_backward"] + ["matmul"] * 4
    leaves = [x.full_tensor().detach().double().requires_grad_() for x in (x, up, down)]
    F.linear(F.gelu(F.linear(*leaves[:2])), leaves[2]).sum().backward()
    for ours, exact in zip((x, up, down), leaves, strict=True):
        assert_near(ours.grad.full_tensor(), exact.grad, torch.float32)


def check_a_gradient_that_arrives_as_a_sum():
    sample = Sample.of("matmul", a=(4, 6), b=(6, 4))
    a, b = (x.requires_grad_() for x in distribute(sample, mesh_of(), dict(a=S1, b=S0)))
    grad = torch.arange(16.0).view(4, 4)
    (found,) = torch.autograd.grad(sample.ours(a, b), a, spread(grad, mesh_of(), [P]))
    assert_near(found.full_tensor(), grad.double() @ sample.tensors()[1].double().T, sample.dtype)


def check_matmul():
    sample = Sample.of("matmul", a=(3, 5, 7), b=(1, 7, 5))
    verify(sample, S0, a=S0)
    verify(sample, S1, a=S1)
    verify(sample, S2, b=S2)
    verify(sample, P, a=S2, b=S1)
    verify(sample, None, 1, a=P, b=P)
    verify(Sample.of("matmul", a=(7,), b=(3, 7, 5)), S0, b=S0)
    verify(Sample.of("matmul", a=(7,), b=(7,)), P, a=S0, b=S0)


def check_vector_ops():
    for name in ("add", "gated_residual", "gated_activation", "rms_norm", "layer_norm", "rope", "group_norm"):
        sample = SAMPLES[name]
        first = next(iter(sample.shapes))
        rows = S0 if name == "group_norm" else S1
        verify(sample, rows, **{first: rows})
        elementwise = name.startswith(("add", "gated"))
        verify(sample, S2 if elementwise else None, 0 if elementwise else 1, **{first: S2})


def check_sums_are_reduced_unless_the_op_is_linear():
    verify(SAMPLES["add"], P, input=P, other=P)
    verify(SAMPLES["add"], None, 1, input=P)
    verify(SAMPLES["rms_norm"], None, 1, input=P)


def check_an_empty_shard():
    verify(Sample.of("matmul", a=(1, 8), b=(8, 4)), S0, a=S0)
    verify(Sample.of("linear", input=(3, 1), weight=(4, 1), bias=(4,)), P, input=S1, weight=S1)
    verify(Sample.of("rms_norm", input=(1, 8), weight=(8,)), None, 1, input=S0)


def check_two_dimensional_meshes():
    for mesh in (mesh_of(2, 1), mesh_of(1, 2)):
        verify(attention(2, 2), (S0, S1), mesh=mesh, **all_on((S0, S1)))
        verify(linear(), (S0, P), mesh=mesh, input=(S0, S2), weight=(R, S1))


def check_inference_mode_and_the_private_ops():
    for sample in (attention(2, 1), SAMPLES["rms_norm"]):
        placement = {next(iter(sample.shapes)): S0}
        verify(sample, S0, function=sample.private, **placement)
        for function in (sample.ours, sample.private):
            with torch.inference_mode(), tt.trace() as calls:
                out = function(*distribute(sample, mesh_of(), placement))
                assert_near(out.full_tensor(), sample.exact(*sample.tensors()), sample.dtype)
            assert kernels(calls) == [sample.op]


def check_the_result_can_be_viewed_as_its_strides_say():
    sample = Sample.of("flash_attn", query=(1, 6, 2, 16), key=(1, 6, 2, 16), value=(1, 6, 2, 16))
    q, k, v = (x.transpose(1, 2) for x in distribute(sample, mesh_of(), all_on(S1)))
    out = tuned.flash_attn(q, k, v, is_causal=True).transpose(1, 2).view(1, 6, 32)
    exact = sample._replace(options={"is_causal": True}).exact(*(x.transpose(1, 2) for x in sample.tensors()))
    assert_near(out.full_tensor(), exact.transpose(1, 2).flatten(2), sample.dtype)


def check_autocast():
    sample = linear(activation="silu")
    with torch.autocast("cpu", torch.float16):
        out = sample.ours(*distribute(sample, mesh_of(), dict(weight=S0, bias=S0)))
    assert_near(out.full_tensor(), sample.exact(*sample.tensors()), torch.float16)


def check_second_derivatives():
    """The loss stays a DTensor throughout, since `full_tensor` has no second derivative on torch 2.11."""

    def of_penalty(function, xs):
        firsts = torch.autograd.grad(function(*xs).square().sum(), xs, create_graph=True)
        return torch.autograd.grad([x * x for x in firsts], xs, [torch.ones_like(x) for x in firsts])

    sample = linear(activation="silu")
    exact = of_penalty(sample.exact, [x.double().requires_grad_() for x in sample.tensors()])
    for placements in [dict(weight=S0), dict(input=S2, weight=S1), dict(input=P)]:
        tensors = [x.requires_grad_() for x in distribute(sample, mesh_of(), placements)]
        with tt.settings(native="always"):
            found = [x.full_tensor() for x in of_penalty(sample.ours, tensors)]
        for ours, theirs in zip(found, exact, strict=True):
            assert_near(ours, theirs, sample.dtype)


def check_an_integer_bias_is_added_once():
    x, weight, bias = torch.arange(8).view(2, 4), torch.arange(12).view(3, 4), torch.tensor([1, 3, 5])
    out = tuned.linear(*(spread(t, mesh_of(), [p]) for t, p in [(x, S1), (weight, S1), (bias, R)]))
    assert torch.equal(out.full_tensor(), F.linear(x, weight, bias))


def check_torch_func():
    sample = SAMPLES["gated_residual"]
    tensors, plain = distribute(sample, mesh_of(), dict(input=S0)), [x.double() for x in sample.tensors()]
    for transform in (lambda f: torch.vmap(f, (0, 0, None)), lambda f: torch.func.grad(lambda *xs: f(*xs).sum(), 2)):
        assert_near(transform(sample.ours)(*tensors).full_tensor(), transform(sample.exact)(*plain), sample.dtype)
    try:
        tangent = torch.func.jvp(sample.ours, tuple(tensors), tuple(tensors))[1]
    except NotImplementedError:  # DTensor's own refusal.
        with pytest.raises(NotImplementedError):
            torch.func.jvp(sample.theirs, tuple(tensors), tuple(tensors))
    else:
        assert_near(tangent.full_tensor(), torch.func.jvp(sample.exact, tuple(plain), tuple(plain))[1], sample.dtype)


def check_flops_are_this_ranks():
    sample = Sample.of("matmul", a=(4, 6), b=(6, 8))
    with FlopCounterMode(display=False) as counter:
        sample.ours(*distribute(sample, mesh_of(), dict(a=S0)))
    assert counter.get_total_flops() == 2 * 2 * 6 * 8


def check_compiled():
    def block(query, key, value, weight, bias):
        heads = F.scaled_dot_product_attention(tuned.rms_norm(query), key, value)
        return tuned.linear(heads.transpose(1, 2).flatten(2), weight, bias, activation="silu")

    class Block(Sample):
        def exact(self, query, key, value, weight, bias):
            heads = attention().exact(F.rms_norm(query, (16,), None, 1e-6), key, value)
            return F.silu(F.linear(heads.transpose(1, 2).flatten(2), weight, bias))

    sample = Block("flash_attn", attention().shapes | {"weight": (8, 32), "bias": (8,)}, {})
    compiled = torch.compile(block, backend="aot_eager", fullgraph=True)
    with tt.patch_sdpa():
        ops = ["rms_norm", "flash_attn", "linear"]
        verify(sample, None, None, function=compiled, ops=ops, **all_on(S1), weight=S1)


def check_one_dynamic_graph_serves_two_lengths():
    compiled = torch.compile(lambda x, w: tuned.rms_norm(x, w), backend="aot_eager", fullgraph=True, dynamic=True)
    for length, stance in [(6, "default"), (10, "fail_on_recompile")]:
        sample = Sample.of("rms_norm", input=(2, length, 8), weight=(8,))
        with torch.compiler.set_stance(stance):
            out = compiled(*distribute(sample, mesh_of(), dict(input=S0)))
        assert_near(out.full_tensor(), sample.exact(*sample.tensors()), sample.dtype)


def check_a_rank_outside_the_mesh():
    sample, mesh = SAMPLES["rms_norm"], DeviceMesh("cpu", [0])
    out = sample.ours(*(distribute_tensor(x, mesh, [R], src_data_rank=None) for x in sample.tensors()))
    assert (out.shape, out.to_local().numel()) == ((2, 5, 8), 0 if dist.get_rank() else 80)


def check_bad_calls_fail_on_every_rank():
    sample = SAMPLES["rms_norm"]
    (x, _), (_, weight) = distribute(sample, mesh_of(), dict(input=S1)), sample.tensors()
    with pytest.raises(RuntimeError, match="weight must be a DTensor"):
        tuned.rms_norm(x, weight)
    with implicit_replication():
        assert_near(tuned.rms_norm(x, weight).full_tensor(), sample.exact(*sample.tensors()), sample.dtype)
    with pytest.raises(RuntimeError, match="weight must be on the mesh of input"):
        tuned.rms_norm(x, spread(weight, mesh_of(2, 1), [R, R]))
    with pytest.raises(RuntimeError, match=r"other of shape \(6, 8\) does not broadcast"):
        tuned.add(x, spread(torch.ones(6, 8), mesh_of(), [S0]))  # The first rank's shards would fit.
