"""With Inductor, cuDNN and our kernels themselves."""

import diffusers
import pytest
import torch
from torch._dynamo.utils import counters

import torch_tunedops as tt
from tests.integrations import tiny_pipelines
from tests.integrations.checks import distance, served
from tests.integrations.tiny_models import randomised
from tests.optimization.vaes import noise, vae
from torch_tunedops.arch import detect

pytestmark = pytest.mark.gpu


@pytest.fixture(autouse=True)
def no_fallback(recwarn):
    yield
    assert not [x.message for x in recwarn if "runs eagerly" in str(x.message)]


@pytest.mark.parametrize("offload", [None, "enable_model_cpu_offload"])
@pytest.mark.parametrize("name", ["flux", "wan", "sdxl"])
def test_a_pipeline_gives_its_picture(name, offload):
    expected = tiny_pipelines.generate(name, tiny_pipelines.pipeline(name, "cuda", torch.float16))
    pipe = tt.optimize(tiny_pipelines.pipeline(name, "cpu", torch.float16))
    getattr(pipe, offload)() if offload else pipe.to("cuda")
    with tt.settings(native="never"), tt.trace() as calls:
        assert distance(tiny_pipelines.generate(name, pipe), expected) < 0.02
    assert served(calls)["flash_attn"] > 0


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_wans_real_decoder_is_right_needs_no_more_memory_and_compiles_no_graph(dtype):
    def decoded(z):
        torch.cuda.reset_peak_memory_stats()
        return model.decode(z).sample.cpu(), torch.cuda.max_memory_allocated()

    model, z = randomised(diffusers.AutoencoderKLWan(), "cuda", dtype), noise("cuda", 1, 16, 4, 30, 52, dtype=dtype)
    expected, memory = decoded(z)
    graphs = counters["stats"]["unique_graphs"]
    tt.optimize(model).decode(z[..., :20, :24])
    with tt.trace() as calls:
        got, our_memory = decoded(z)
    assert served(calls)["causal_conv" if detect(z.device).has_wgmma else "conv_epilogue"] >= 4 * 30
    assert distance(got, expected) < (0.01 if dtype == torch.float32 else 0.05)
    assert our_memory <= memory and counters["stats"]["unique_graphs"] == graphs


@pytest.mark.parametrize("name", ["wan22", "qwen", "ltx", "hunyuan"])
def test_other_vaes_decode_and_encode(name):
    results = []
    for model in (tt.optimize(vae(name, "cuda")), vae(name, "cuda")):
        torch.manual_seed(0)
        video = model.decode(noise("cuda", 1, 4, 3, 4, 6)).sample
        results.append((video, model.encode(video).latent_dist.mean))
    assert max(map(distance, *results)) < 0.02
