"""`attn_implementation="tuned"` on models built from configs, and the attention function by itself."""

import copy
import math
from functools import partial
from types import SimpleNamespace

import pytest
import torch
import transformers

import torch_tunedops as tt
from tests.integrations.checks import assert_as_accurate, distance, only_our_kernels, served
from tests.integrations.tiny_models import randomised
from torch_tunedops.integrations.transformers import attention

DECODER = dict(
    vocab_size=50,
    hidden_size=64,
    intermediate_size=64,
    num_hidden_layers=1,
    num_attention_heads=2,
    num_key_value_heads=1,
    head_dim=32,
    pad_token_id=0,
    bos_token_id=1,
    eos_token_id=None,
)


def build(config, implementation, device, dtype=torch.float16, auto=transformers.AutoModelForCausalLM):
    return randomised(auto.from_config(copy.deepcopy(config), attn_implementation=implementation), device, dtype)


def tokens(device, padding=None):
    ids = torch.randint(2, 50, (2, 9), generator=torch.Generator().manual_seed(0))
    mask = torch.ones_like(ids)
    if padding:
        mask[0, slice(None, 3) if padding == "left" else slice(-3, None)] = 0
    return dict(input_ids=ids.to(device), attention_mask=mask.to(device))


def generate(model, padding, cache):
    result = model.generate(
        **tokens(model.device, padding),
        max_new_tokens=3,
        cache_implementation=cache,
        disable_compile=True,
        output_logits=True,
        return_dict_in_generate=True,
        # The same continuation in every dtype, whatever near ties the random weights have.
        prefix_allowed_tokens_fn=lambda row, ids: [len(ids)],
    )
    return torch.stack(result.logits)


def compare(config, run, device, **options):
    """Check `run(model)`, a tensor or a tuple of them, against eager attention, and return our calls."""
    exact = run(build(config, "eager", device, torch.float32, **options))
    plain = run(build(config, "eager", device, **options))
    with only_our_kernels() as calls:
        ours = run(build(config, "tuned", device, **options))
    for results in zip(ours, plain, exact, strict=True) if isinstance(ours, tuple) else [(ours, plain, exact)]:
        assert_as_accurate(*results)
    return served(calls)


@pytest.mark.parametrize("padding", [None, "left", "right"])
@pytest.mark.parametrize("window", [None, 4])
def test_grouped_heads_with_padding_and_a_window(window, padding, device):
    inputs = tokens(device, padding)

    def run(model):
        logits = model(**inputs).logits
        assert logits.isfinite().all()
        return logits[inputs["attention_mask"].bool()]

    assert compare(transformers.MistralConfig(**DECODER, sliding_window=window), run, device) == {"flash_attn": 1}


@pytest.mark.parametrize(
    ("window", "padding", "cache"),
    [(None, None, "dynamic"), (None, "left", "dynamic"), (None, None, "static"), (4, "left", "dynamic")],
)
def test_generate(window, padding, cache, device):
    config = transformers.MistralConfig(**DECODER, sliding_window=window)
    assert compare(config, partial(generate, padding=padding, cache=cache), device) == {"flash_attn": 3}


def test_several_new_tokens_see_the_whole_cache(device):
    ids = tokens(device)["input_ids"][:1]

    def run(model):
        options = dict(max_new_tokens=1, output_logits=True, return_dict_in_generate=True)
        return model.generate(ids, prefill_chunk_size=5, **options).logits[0]

    assert compare(transformers.LlamaConfig(**DECODER), run, device) == {"flash_attn": 2}


@pytest.mark.parametrize("padding", [None, "right"])
def test_position_bias_in_an_encoder_and_a_decoder(padding, device):
    config = transformers.T5Config(vocab_size=50, d_model=32, d_kv=16, d_ff=32, num_layers=1, num_heads=2)
    inputs = tokens(device, padding)

    def run(model):
        return model(**inputs, decoder_input_ids=inputs["input_ids"][:, :5]).logits

    assert compare(config, run, device, auto=transformers.AutoModelForSeq2SeqLM) == {"flash_attn": 3}


def test_switching_a_loaded_model_on_and_off(device):
    model, inputs = build(transformers.LlamaConfig(**DECODER), "sdpa", device), tokens(device, "right")
    with only_our_kernels() as calls:
        before = model(**inputs).logits
        model.set_attn_implementation("tuned")
        ours = model(**inputs).logits
        model.set_attn_implementation("sdpa")
        after = model(**inputs).logits
    assert served(calls) == {"flash_attn": 1}
    assert distance(ours, before) < 2e-3
    assert torch.equal(after, before)


def test_compiles_into_one_graph(device):
    inputs = tokens(device, "right")

    def run(model):
        if model.config._attn_implementation == "tuned":
            model = torch.compile(model, backend="aot_eager", fullgraph=True)
        return model(**inputs, use_cache=False).logits

    assert compare(transformers.LlamaConfig(**DECODER), run, device) == {"flash_attn": 1}


def test_float64_training_goes_to_pytorch_with_a_record(device):
    config = transformers.T5Config(
        vocab_size=50, d_model=32, d_kv=16, d_ff=32, num_layers=1, num_heads=2, decoder_start_token_id=0
    )
    inputs = tokens(device, "right")

    def gradients(implementation):
        model = build(config, implementation, device, torch.float64, transformers.AutoModelForSeq2SeqLM)
        model.requires_grad_(True)(**inputs, labels=inputs["input_ids"]).loss.backward()
        return {name: parameter.grad for name, parameter in model.named_parameters()}

    with tt.trace() as calls:
        ours = gradients("tuned")
    assert [(call.implementation, call.source) for call in calls] == [("native", "fallback")] * 3
    torch.testing.assert_close(ours, gradients("eager"), rtol=1e-4, atol=1e-4)


def test_attention_weights_are_returned_on_request(device):
    config, inputs = transformers.LlamaConfig(**DECODER), tokens(device)
    expected = build(config, "eager", device, torch.float32)(**inputs, output_attentions=True)
    actual = build(config, "tuned", device, torch.float32)(**inputs, output_attentions=True)
    assert len(actual.attentions) == 1
    torch.testing.assert_close((actual.logits, actual.attentions), (expected.logits, expected.attentions))


def capped_or_sunk(name):
    """One layer has a window, and the other sees all the past."""
    layers = DECODER | dict(num_hidden_layers=2, sliding_window=4)
    if name == "gemma2":
        return transformers.Gemma2Config(**layers, attn_logit_softcapping=0.5, query_pre_attn_scalar=32)
    return transformers.GptOssConfig(
        **layers, num_local_experts=1, num_experts_per_tok=1, experts_implementation="batched_mm"
    )


@pytest.mark.parametrize(("padding", "compiled"), [(None, False), ("left", False), ("left", True)])
@pytest.mark.parametrize("name", ["gemma2", "gpt_oss"])
def test_models_with_a_softcap_or_sinks_train(name, padding, compiled, device):
    inputs = tokens(device, padding)

    def run(model):
        parameters = [x.requires_grad_() for name, x in model.named_parameters() if "self_attn" in name]
        if compiled and model.config._attn_implementation == "tuned":
            model = torch.compile(model, backend="aot_eager", fullgraph=True)
        logits = model(**inputs, use_cache=False).logits[inputs["attention_mask"].bool()]
        grad = torch.arange(logits.numel(), device=device).sin().view_as(logits).to(logits.dtype)
        return logits.detach(), *torch.autograd.grad(logits, parameters, grad)

    assert compare(capped_or_sunk(name), run, device) == {"flash_attn": 2, "flash_attn_backward": 2}


@pytest.mark.parametrize("cache", ["dynamic", "static"])
@pytest.mark.parametrize("name", ["gemma2", "gpt_oss"])
def test_models_with_a_softcap_or_sinks_generate(name, cache, device):
    assert compare(capped_or_sunk(name), partial(generate, padding=None, cache=cache), device) == {"flash_attn": 6}


def test_a_gemma2_whose_masks_contradict_its_layers_keeps_its_default(device):
    config = transformers.Gemma2Config(**DECODER, use_bidirectional_attention=True)
    if transformers.Gemma2ForCausalLM._supports_sdpa:
        pytest.skip("this release of transformers runs it with SDPA's masks too")
    with pytest.warns(UserWarning, match='uses attn_implementation="eager" instead of "tuned"'):
        build(config, "tuned", device)


def test_a_model_with_its_own_attention_code_keeps_its_default(device):
    """It would get no mask from us, and see the future."""
    config = transformers.BloomConfig(vocab_size=50, hidden_size=32, n_layer=1, n_head=2)
    with pytest.warns(UserWarning, match='uses attn_implementation="eager" instead of "tuned"'):
        model = build(config, "tuned", device)
    assert torch.equal(model(**tokens(device)).logits, build(config, "eager", device)(**tokens(device)).logits)


def test_a_model_that_looks_its_classes_up_by_name_keeps_its_default():
    config = transformers.Data2VecVisionConfig(
        hidden_size=16, num_hidden_layers=1, num_attention_heads=1, intermediate_size=16, image_size=16
    )
    with pytest.warns(UserWarning, match='only by the name "sdpa"'):
        model = transformers.AutoModel.from_config(config, attn_implementation="tuned")
    assert model.config._attn_implementation == "sdpa"


def operands(device, queries=6, keys=6):
    generator = torch.Generator().manual_seed(0)
    shapes = ((1, 4, queries, 16), (1, 2, keys, 16), (1, 2, keys, 16))
    return [torch.randn(shape, generator=generator).half().to(device) for shape in shapes]


def formula(q, k, v, visible=lambda row, column: True, *, scale=0.25, bias=0, softcap=None, sinks=None):
    q, k, v = (x.double().repeat_interleave(4 // x.shape[1], dim=1) for x in (q, k, v))
    scores = q @ k.mT * scale
    scores = (softcap * (scores / softcap).tanh() if softcap else scores) + bias
    keep = torch.tensor([[visible(row, column) for column in range(k.shape[2])] for row in range(q.shape[2])])
    weights = scores.exp() * keep.to(q.device)
    total = weights.sum(-1, keepdim=True) + (0 if sinks is None else sinks.double().exp().view(1, 4, -1, 1))
    return (weights / total @ v).transpose(1, 2)


def assert_rounds_to(actual, expected):
    assert actual.dtype == torch.float16
    assert actual.is_contiguous()
    assert distance(actual, expected) < torch.finfo(torch.float16).eps


CAUSAL, BIDIRECTIONAL = SimpleNamespace(is_causal=True), SimpleNamespace(is_causal=False)
STARTS = torch.tensor([0, 2, 6], dtype=torch.int32)


@pytest.mark.parametrize(
    ("module", "queries", "arguments", "visible"),
    [
        (CAUSAL, 6, dict(is_causal=False), lambda i, j: True),
        (BIDIRECTIONAL, 6, dict(is_causal=True), lambda i, j: j <= i),
        (CAUSAL, 4, {}, lambda i, j: j <= i),
        (CAUSAL, 1, {}, lambda i, j: True),
        (CAUSAL, 6, dict(sliding_window=2), lambda i, j: i - 2 < j <= i),
        (CAUSAL, 1, dict(sliding_window=2), lambda i, j: j >= 4),
        (BIDIRECTIONAL, 6, dict(sliding_window=2), lambda i, j: abs(i - j) < 2),
        (BIDIRECTIONAL, 6, dict(sliding_window=(-1, 1)), lambda i, j: j <= i + 1),
        (CAUSAL, 6, dict(cu_seq_lens_q=STARTS, cu_seq_lens_k=STARTS), lambda i, j: j <= i and (i < 2) == (j < 2)),
        (BIDIRECTIONAL, 6, dict(cu_seq_lens_q=2 * STARTS, cu_seq_lens_k=2 * STARTS), lambda i, j: True),
    ],
)
def test_arguments_that_hide_keys(module, queries, arguments, visible, device):
    q, k, v = operands(device, queries)
    with only_our_kernels() as calls:
        out, _ = attention(module, q, k, v, None, scaling=0.4, use_cache=True, **arguments)
    assert served(calls) == {"flash_attn": 1}
    assert_rounds_to(out, formula(q, k, v, visible, scale=0.4))


@pytest.mark.parametrize("queries", [1, 6])
def test_an_additive_mask_and_a_bias_are_summed(queries, device):
    q, k, v = operands(device, queries)
    bias = torch.arange(4 * queries * 6.0, device=device).sin().view(1, 4, queries, 6).half()
    mask = torch.tensor([0, -math.inf, 1, 0, -2, 0], device=device).view(1, 1, 1, 6)
    with only_our_kernels():
        out, _ = attention(CAUSAL, q, k, v, mask, position_bias=bias)
    assert_rounds_to(out, formula(q, k, v, bias=bias + mask))


def cap_or_sinks(name, q):
    """Return an argument for `attention`, and the same for `formula`. `s_aux` is for each head, `sinks` each query."""
    if name == "softcap":
        return dict(softcap=0.5), dict(softcap=0.5)
    sinks = (q[0, :, 0, 0] if name == "s_aux" else q[..., -1:]).detach().requires_grad_()
    return {name: sinks}, dict(sinks=sinks)


@pytest.mark.parametrize(("queries", "window"), [(6, None), (4, 2), (1, None)])
@pytest.mark.parametrize("name", ["softcap", "s_aux", "sinks"])
def test_a_softcap_and_sinks_run_on_our_kernels_in_both_passes(name, queries, window, device):
    q, k, v = (x.requires_grad_() for x in operands(device, queries))
    ours, theirs = cap_or_sinks(name, q)
    leaves = [q, k, v, *filter(torch.is_tensor, ours.values())]
    expected = formula(q, k, v, lambda i, j: queries == 1 or i - (window or 6) < j <= i, **theirs)
    grad = expected.detach().sin().half()
    with only_our_kernels() as calls:
        out, _ = attention(CAUSAL, q, k, v, None, sliding_window=window, **ours)
        gradients = torch.autograd.grad(out, leaves, grad)
    assert served(calls) == {"flash_attn": 1, "flash_attn_backward": 1}
    assert_rounds_to(out, expected)
    for found, wanted in zip(gradients, torch.autograd.grad(expected, leaves, grad.double()), strict=True):
        assert_rounds_to(found.contiguous(), wanted)


def test_a_softcap_follows_autocast(device):
    """Rotary embeddings leave the query and key in float32."""
    q, k, v = operands(device)
    bias = torch.arange(6.0, device=device).sin().bfloat16().expand(1, 4, 6, 6)
    with only_our_kernels(), torch.autocast(device, torch.float16):
        out, _ = attention(BIDIRECTIONAL, q.float(), k.float(), v, None, position_bias=bias, softcap=0.5)
    assert_rounds_to(out, formula(q, k, v, bias=bias, softcap=0.5))


@pytest.mark.parametrize("name", ["softcap", "s_aux", "sinks"])
def test_the_weights_are_computed_by_pytorch(name, device):
    q, k, v = operands(device)
    ours, theirs = cap_or_sinks(name, q)
    with tt.trace() as calls:
        out, weights = attention(CAUSAL, q, k, v, None, output_attentions=True, **ours)
    assert [(call.implementation, call.source) for call in calls] == [("native", "fallback")]
    assert weights.shape == (1, 4, 6, 6)
    assert_rounds_to(out, formula(q, k, v, lambda i, j: j <= i, **theirs))


@pytest.mark.parametrize("arguments", [{}, dict(softcap=0.5)])
def test_dropout_acts(arguments, device):
    out, _ = attention(CAUSAL, *operands(device), None, dropout=1.0, **arguments)
    assert not out.any()


def test_sparse_indices_without_a_mask_are_refused(device):
    with pytest.raises(ValueError, match="`indices`"):
        attention(CAUSAL, *operands(device), None, indices=torch.zeros(1, 6, 2, dtype=torch.long))
