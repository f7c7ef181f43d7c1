"""8 bits on q, k and v of trained models, whose scores are far sharper than random ones.

The interpreter is slow, so without a GPU each layer gives one head and some of its queries, with all their keys.
"""

import pytest
import torch

from tests.integrations.test_transformers_pretrained import why_unavailable
from tests.ops.attention.oracle import DEVICE
from tests.ops.attention.quantised.captures import DINOV2, WHISPER, captured

LAYERS = [(name, layer) for name, depth in [(DINOV2, 12), (WHISPER, 4)] for layer in range(depth)]
DTYPES = [torch.bfloat16] if DEVICE == "cpu" else [torch.bfloat16, torch.float16]


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize(("name", "layer"), LAYERS)
def test_every_head_keeps_its_direction(name, layer, dtype, small, device, always_rounded):
    if reason := why_unavailable(name):
        pytest.skip(reason)
    call = captured(name)[layer].map(lambda x: x.to(dtype))
    if device == "cpu":
        head = layer % call.q.shape[1]
        call = call.map(lambda x: x[:, head : head + 1])
        call = call._replace(q=call.q[:, :, :: -(-call.q.shape[2] // 128)])
    small.check(call)


@pytest.mark.gpu
@pytest.mark.parametrize("name", [DINOV2, WHISPER])
def test_few_heads_stay_exact(name, small):
    if reason := why_unavailable(name):
        pytest.skip(reason)
    heads = exact = 0
    for call in captured(name):
        small.run(call.map(torch.Tensor.bfloat16))
        heads, exact = heads + call.q.shape[1], exact + len(small.exact)
    print(f"{small.name}: {exact} of {heads} heads stay exact")
    assert exact <= heads // 8
