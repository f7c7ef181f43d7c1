"""Putting the patch in place, taking it away, and whom it reaches."""

import copy
import functools
import io
import pickle
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torch.nn.functional as F

import torch_tunedops as tt
from tests.ops.attention.oracle import assert_right, holes, noise, pytorch_sdpa, random_call


@pytest.fixture(autouse=True)
def _starts_and_ends_unpatched():
    assert F.scaled_dot_product_attention is pytorch_sdpa
    with tt.settings(tune="off", native="never"):
        yield
    left, F.scaled_dot_product_attention = F.scaled_dot_product_attention, pytorch_sdpa
    assert left is pytorch_sdpa


def model(q, k, v):
    return F.scaled_dot_product_attention(q, k, v, is_causal=True)


def reaches_us(function=model):
    call = random_call(causal=True)
    with tt.trace() as calls:
        assert_right(function(*call[:3]), call)
    return bool(calls)


def test_remove_restores_pytorch_and_can_be_repeated():
    handle = tt.patch_sdpa()
    assert reaches_us()
    handle.remove()
    assert not reaches_us()
    with tt.patch_sdpa():
        handle.remove()
        assert reaches_us()


@pytest.mark.parametrize("first", [0, 1])
def test_two_patches_end_with_the_last_handle(first):
    handles = [tt.patch_sdpa(), tt.patch_sdpa()]
    handles.pop(first).remove()
    assert reaches_us()
    handles.pop().remove()
    assert not reaches_us()


def test_a_with_block_ends_the_patch_on_an_error():
    with pytest.raises(KeyError), tt.patch_sdpa():
        raise KeyError
    assert not reaches_us()


def test_another_librarys_earlier_patch_comes_back():
    F.scaled_dot_product_attention = theirs = functools.partial(pytorch_sdpa)
    with tt.patch_sdpa():
        assert reaches_us()
    assert F.scaled_dot_product_attention is theirs
    F.scaled_dot_product_attention = pytorch_sdpa


def test_our_function_assigned_by_hand_stays():
    F.scaled_dot_product_attention = tt.scaled_dot_product_attention
    tt.patch_sdpa().remove()
    assert reaches_us()
    F.scaled_dot_product_attention = pytorch_sdpa


def test_another_librarys_later_patch_stays():
    with tt.patch_sdpa():
        ours = F.scaled_dot_product_attention
        F.scaled_dot_product_attention = theirs = functools.partial(ours)
    assert F.scaled_dot_product_attention is theirs
    F.scaled_dot_product_attention = ours  # They undo theirs.
    tt.patch_sdpa().remove()


def test_patching_over_a_later_patch_unwinds_in_order():
    with tt.patch_sdpa():
        ours = F.scaled_dot_product_attention
        F.scaled_dot_product_attention = theirs = functools.partial(ours)
        with tt.patch_sdpa():
            assert reaches_us()
        assert F.scaled_dot_product_attention is theirs
        F.scaled_dot_product_attention = ours


def test_the_patch_reaches_threads_that_already_run():
    with ThreadPoolExecutor(1) as pool:
        assert not pool.submit(reaches_us).result()
        with tt.patch_sdpa():
            assert pool.submit(reaches_us).result()


def test_threads_may_patch_and_remove_at_once():
    def work(_):
        with tt.patch_sdpa():
            return F.scaled_dot_product_attention is tt.scaled_dot_product_attention

    with ThreadPoolExecutor(4) as pool:
        assert all(pool.map(work, range(400)))


def test_keyword_arguments():
    call = random_call(lead=(1, 2), mask=holes(1, 72), causal=True, scale=0.3, gqa=True)
    q, k, v, mask = call[:4]
    with tt.patch_sdpa():
        out = F.scaled_dot_product_attention(
            query=q, key=k, value=v, attn_mask=mask, dropout_p=0, is_causal=True, scale=0.3, enable_gqa=True
        )
        with pytest.raises(TypeError):
            F.scaled_dot_product_attention(q, k, v, None, 0.0, False, 0.3)
    assert_right(out, call)


@pytest.mark.parametrize("name", ["query", "key", "value", "attn_mask"])
def test_an_argument_that_is_no_tensor_raises_as_in_pytorch(name):
    arguments = dict(zip(["query", "key", "value"], random_call(), strict=False)) | {name: [1.0]}
    with tt.settings(native="race"), tt.patch_sdpa(), pytest.raises(TypeError, match=name):
        F.scaled_dot_product_attention(**arguments)


def test_multihead_attention(device):
    layer = torch.nn.MultiheadAttention(128, 2, batch_first=True, device=device, dtype=torch.float16)
    x, context, padding = noise(2, 40, 128), noise(2, 50, 128, seed=1), ~holes(2, 50)
    with torch.no_grad():
        expected, _ = layer(x, context, context, padding, need_weights=False)
        with tt.patch_sdpa(), tt.trace() as calls:
            out, _ = layer(x, context, context, padding, need_weights=False)
    assert len(calls) == 1
    torch.testing.assert_close(out, expected, atol=2e-3, rtol=2e-3)


def test_a_model_that_is_already_compiled_follows_the_patch():
    torch.compiler.reset()
    compiled = torch.compile(model, backend="aot_eager", fullgraph=True)
    assert not reaches_us(compiled)
    with tt.patch_sdpa():
        assert reaches_us(compiled)
    assert not reaches_us(compiled)


@pytest.mark.filterwarnings("ignore:.*torch.jit", "ignore::torch.jit.TracerWarning")
@pytest.mark.skipif(not hasattr(torch.jit, "script"), reason="this PyTorch has no TorchScript")
@pytest.mark.parametrize("how", ["script", "trace"])
def test_torchscript_records_pytorchs_op(how):
    with tt.settings(native="race"), tt.patch_sdpa():
        recorded = torch.jit.script(model) if how == "script" else torch.jit.trace(model, random_call()[:3])
    assert "aten::scaled_dot_product_attention" in str(recorded.graph)
    assert not reaches_us(torch.jit.load(io.BytesIO(recorded.save_to_buffer())))


@pytest.mark.parametrize("native", ["race", "never"])
def test_symbolic_trace_records_pytorchs_function(native):
    with tt.settings(native=native), tt.patch_sdpa():
        with tt.trace() as calls:
            graph = torch.fx.symbolic_trace(model)
        assert not calls
        assert not reaches_us(graph)


@pytest.mark.parametrize("strict", [False, True])
def test_export(strict):
    class Model(torch.nn.Module):
        def forward(self, q, k, v):
            return model(q, k, v)

    with tt.patch_sdpa():
        program = torch.export.export(Model(), random_call()[:3], strict=strict)
    assert reaches_us(program.module())


def test_like_the_builtin_it_is_no_method_and_survives_a_copy():
    call = random_call()
    with tt.patch_sdpa():

        class Layer:
            attend = F.scaled_dot_product_attention

    assert Layer.attend is tt.scaled_dot_product_attention
    assert_right(Layer().attend(*call[:3]), call)
    assert pickle.loads(pickle.dumps(Layer.attend)) is copy.deepcopy(Layer.attend) is Layer.attend
