"""`attn_implementation="tuned"` on models built from configs, and the attention function by itself."""

import copy
import math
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


def compare(config, run, device, **options):
    """Check `run(model)` against eager attention, and return our calls."""
    exact = run(build(config, "eager", device, torch.float32, **options))
    plain = run(build(config, "eager", device, **options))
    with only_our_kernels() as calls:
        ours = run(build(config, "tuned", device, **options))
    assert_as_accurate(ours, plain, exact)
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
    def run(model):
        result = model.generate(
            **tokens(device, padding),
            max_new_tokens=3,
            cache_implementation=cache,
            disable_compile=True,
            output_logits=True,
            return_dict_in_generate=True,
            # The same continuation in every dtype, whatever near ties the random weights have.
            prefix_allowed_tokens_fn=lambda row, ids: [len(ids)],
        )
        return torch.stack(result.logits)

    assert compare(transformers.MistralConfig(**DECODER, sliding_window=window), run, device) == {"flash_attn": 3}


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


def test_float32_training_goes_to_pytorch_with_a_record(device):
    config = transformers.T5Config(
        vocab_size=50, d_model=32, d_kv=16, d_ff=32, num_layers=1, num_heads=2, decoder_start_token_id=0
    )
    inputs = tokens(device, "right")

    def gradients(implementation):
        model = build(config, implementation, device, torch.float32, transformers.AutoModelForSeq2SeqLM)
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


@pytest.mark.filterwarnings("ignore:.*instead of .tuned.")
def test_a_softcap_is_never_dropped(device):
    """Some releases of transformers let this model use SDPA, and others do not."""
    config = transformers.Gemma2Config(**DECODER, attn_logit_softcapping=0.5, query_pre_attn_scalar=32)
    expected, actual = (build(config, name, device, torch.float32)(**tokens(device)) for name in ("eager", "tuned"))
    torch.testing.assert_close(actual.logits, expected.logits)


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


@pytest.mark.parametrize("name", ["softcap", "s_aux", "sinks"])
def test_what_the_kernels_lack_is_computed_by_pytorch(name, device):
    q, k, v = operands(device)
    sinks = {"s_aux": torch.arange(4.0, device=device), "sinks": q[..., :1]}.get(name)
    with tt.trace() as calls:
        out, _ = attention(CAUSAL, q, k, v, None, **{name: 0.5 if sinks is None else sinks})
    assert [(call.implementation, call.source) for call in calls] == [("native", "fallback")]
    assert_rounds_to(out, formula(q, k, v, lambda i, j: j <= i, softcap=0.5 if sinks is None else None, sinks=sinks))


@pytest.mark.parametrize("arguments", [{}, dict(softcap=0.5)])
def test_dropout_acts(arguments, device):
    out, _ = attention(CAUSAL, *operands(device), None, dropout=1.0, **arguments)
    assert not out.any()


def test_sparse_indices_without_a_mask_are_refused(device):
    with pytest.raises(ValueError, match="`indices`"):
        attention(CAUSAL, *operands(device), None, indices=torch.zeros(1, 6, 2, dtype=torch.long))
