"""Which of SDPA's calls with gradients or dropout a GPU sends to our kernels under the default setting."""

import pytest
import torch
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode

import torch_tunedops as tt
from tests.ops.attention.cross_compile import ARCHES
from tests.ops.attention.variants.oracle import qkv
from torch_tunedops.ops.attention import training


def empty(*shape, dtype=torch.bfloat16, requires_grad=False):
    return torch.empty(shape, dtype=dtype, device="meta", requires_grad=requires_grad)


LARGE = empty(2, 24, 4096, 128)
CALLS = {
    "large": (True, {}),
    "dropout": (False, dict(dropout_p=0.1)),
    "key mask": (True, dict(mask=empty(2, 1, 1, 4096, dtype=torch.bool))),
    "expanded key mask": (True, dict(mask=empty(2, 24, 1, 4096).expand(-1, -1, 4096, -1))),
    "five dims, which PyTorch does not fuse": (True, dict(query=LARGE[None], key=LARGE[None], value=LARGE[None])),
    "small": (False, dict(query=empty(2, 24, 16, 128))),
    "dense mask": (False, dict(mask=empty(4096, 4096))),
    "float32 mask": (False, dict(mask=empty(4096, dtype=torch.float32))),
    "five dims and a bias": (False, dict(query=LARGE[None], key=LARGE[None], value=LARGE[None], mask=empty(4096))),
    "learnt mask": (False, dict(mask=empty(4096, requires_grad=True))),
    "broadcast keys": (False, dict(key=LARGE[:1].expand(LARGE.shape))),
    "float32": (False, dict.fromkeys(("query", "key", "value"), LARGE.float())),
    "float32 in five dims": (False, dict.fromkeys(("query", "key", "value"), LARGE[None].float())),
    "wide": (False, dict.fromkeys(("query", "key", "value"), empty(2, 24, 4096, 256))),
}


@pytest.fixture
def takes(monkeypatch):
    monkeypatch.setattr(training.native, "chosen_backend", lambda *call, **options: SDPBackend.FLASH_ATTENTION)

    def takes(arch="sm90", query=LARGE, key=LARGE, value=LARGE, mask=None, dropout_p=0.0):
        monkeypatch.setattr(training, "detect", lambda device: ARCHES[arch])
        return training.takes(query, key, value, mask, dropout_p, False, False)

    return takes


@pytest.mark.parametrize("name", CALLS)
def test_on_hopper(takes, name):
    expected, changes = CALLS[name]
    assert takes(**changes) == expected
    for native in ("never", "always"):
        with tt.settings(native=native):
            assert takes(**changes) == (native == "never")


def test_other_gpus_keep_pytorchs_fused_kernels(takes):
    assert not takes("sm80") and not takes("gfx942") and takes("sm80", LARGE[None], LARGE[None], LARGE[None])


def test_a_gpu_on_which_pytorch_has_no_fused_kernel_gets_ours(takes, monkeypatch):
    monkeypatch.setattr(training.native, "chosen_backend", lambda *call, **options: SDPBackend.MATH)
    assert takes("gfx1100")


def test_a_choice_of_backend_is_respected(takes):
    with sdpa_kernel(SDPBackend.EFFICIENT_ATTENTION):
        assert not takes()


def test_a_fake_gpu_needs_no_driver():
    with FakeTensorMode():
        q = torch.empty(LARGE.shape, dtype=torch.bfloat16, device="cuda")
        assert training.takes(q, q, q, None, 0.0, False, False) in (False, torch.cuda.is_available())


@pytest.mark.gpu
def test_compiled_calls_with_symbolic_sizes_follow_the_same_rules(monkeypatch, device):
    monkeypatch.setattr(training, "LEAST_FLOPS", 0)
    q = qkv(device, 40, 40, heads=(40, 40), dims=(64, 64))["q"].requires_grad_()
    compiled = torch.compile(tt.scaled_dot_product_attention, backend="aot_eager", fullgraph=True, dynamic=True)
    with tt.trace() as calls:
        compiled(q, q, q, torch.ones(40, 40, dtype=torch.bool, device=device)).sum().backward()
    assert [x.source for x in calls] == ["fallback"]


def test_a_mode_around_one_pass_does_not_change_a_checkpoints_route(device, monkeypatch):
    monkeypatch.setattr(training, "INTERPRETED", False)
    q = qkv(device, 9, 9)["q"].requires_grad_()
    out = checkpoint(tt.scaled_dot_product_attention, q, q, q, use_reentrant=False)
    with FlopCounterMode(display=False), tt.trace() as calls:
        out.sum().backward()
    assert [x.source for x in calls] == ["fallback"]
