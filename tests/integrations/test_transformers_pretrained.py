"""`attn_implementation="tuned"` on trained weights, whose scores are far sharper than random ones.

The interpreter's time grows with layers times heads, so without a GPU each model keeps only its first layer.
"""

import copy
import functools

import huggingface_hub
import pytest
import torch
import transformers

from tests.integrations.checks import assert_as_accurate, only_our_kernels, served

TEXTS = ["A lighthouse at dusk, painted in oils by an old sailor", "The capital of France is"]


@functools.cache
def why_unavailable(name):
    """Only a GPU machine may lack a network unannounced. Elsewhere a failed download fails the test."""
    if isinstance(huggingface_hub.try_to_load_from_cache(name, "model.safetensors"), str):
        return None
    if huggingface_hub.is_offline_mode():
        return f"HF_HUB_OFFLINE is set, and {name} is not in the cache"
    if not torch.cuda.is_available():
        return None
    try:  # One request, without the retries of a download.
        huggingface_hub.get_hf_file_metadata(huggingface_hub.hf_hub_url(name, "config.json"), timeout=30)
    except Exception as error:  # Each release of the client raises the errors of another HTTP library.
        return f"cannot download {name}: {error!r}"
    return None


class Pretrained:
    """One model as eager attention in float32, as SDPA in float16, and as ours in float16."""

    def __init__(self, name, auto, device, *depth_options):
        if reason := why_unavailable(name):
            pytest.skip(reason)
        depth = dict.fromkeys(depth_options, 1) if device == "cpu" else {}
        load = functools.partial(auto.from_pretrained, name, **depth)
        self.exact = load(attn_implementation="eager", dtype=torch.float32).to(device)
        self.ours = load(attn_implementation="tuned", dtype=torch.float16).to(device)
        self.plain = copy.deepcopy(self.ours)
        for module in self.plain.modules():  # T5's stacks have configs of their own.
            if isinstance(module, transformers.PreTrainedModel):
                module.set_attn_implementation("sdpa")
        self.layers = self.ours.config.num_hidden_layers
        self.tokenizer = transformers.AutoTokenizer.from_pretrained(name)
        self.tokenizer.pad_token = self.tokenizer.pad_token or self.tokenizer.eos_token

    def tokens(self, side):
        inputs = self.tokenizer(TEXTS, padding=True, padding_side=side, return_tensors="pt").to(self.ours.device)
        assert not inputs.attention_mask.all()
        return inputs

    @torch.no_grad()
    def compare(self, run):
        with only_our_kernels() as calls:
            exact, plain = run(self.exact), run(self.plain)
            assert not calls
            ours = run(self.ours)
        assert_as_accurate(ours, plain, exact)
        return served(calls)

    def compare_generation(self, inputs, steps):
        """Compare each step's logits. Every model continues with the tokens that the exact one chose."""
        options = dict(max_new_tokens=steps, min_new_tokens=steps, pad_token_id=self.tokenizer.pad_token_id)
        chosen = self.exact.generate(**inputs, **options).tolist()
        options |= dict(prefix_allowed_tokens_fn=lambda row, ids: [chosen[row][len(ids)]])
        options |= dict(output_logits=True, return_dict_in_generate=True)
        return self.compare(lambda model: torch.stack(model.generate(**inputs, **options).logits))


def test_bert_with_padding(device):
    bert = Pretrained("sentence-transformers/all-MiniLM-L6-v2", transformers.AutoModel, device, "num_hidden_layers")
    inputs = bert.tokens("right")
    assert bert.compare(lambda model: model(**inputs).last_hidden_state) == {"flash_attn": bert.layers}


def test_gpt2_generates_from_left_padded_prompts(device):
    gpt2 = Pretrained("distilbert/distilgpt2", transformers.AutoModelForCausalLM, device, "n_layer")
    assert gpt2.compare_generation(gpt2.tokens("left"), steps=2) == {"flash_attn": 2 * gpt2.layers}


def test_t5_generates_with_position_bias_and_padding(device):
    auto = transformers.AutoModelForSeq2SeqLM
    t5 = Pretrained("google-t5/t5-small", auto, device, "num_layers", "num_decoder_layers")
    # The encoder runs once. Each step has self-attention and cross-attention.
    assert t5.compare_generation(t5.tokens("right"), steps=2) == {"flash_attn": (1 + 2 * 2) * t5.layers}
