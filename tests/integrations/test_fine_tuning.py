"""A tiny FLUX, fine-tuned for a hundred steps, follows the loss curve that it has with PyTorch's attention."""

import copy

import diffusers
import pytest
import torch
import torch.nn.functional as F

import torch_tunedops as tt
from tests.integrations.checks import distance, only_our_kernels, served, without_cudnn

STEPS, BLOCKS = 100, 2
SIDE, CHANNELS, WORDS, WIDTH = 4, 4, 4, 32
TOLERANCE = 0.01
"""Between two curves, in relative L2. Two of PyTorch's own kernels differ by a tenth of it."""


class LoRA(torch.nn.Module):
    def __init__(self, base, rank=8):
        super().__init__()
        self.base = base
        self.down = torch.nn.Linear(base.in_features, rank, bias=False)
        self.up = torch.nn.Linear(rank, base.out_features, bias=False)
        torch.nn.init.zeros_(self.up.weight)

    def forward(self, x):
        return self.base(x) + self.up(self.down(x))


@without_cudnn()
def train(model, device, rate, seed):
    """Flow matching. Each prompt has its own picture, and reaches the picture's tokens only through attention."""
    torch.manual_seed(seed)
    prompts = torch.randn(2, 1, WORDS, WIDTH).to(device)
    colour = torch.tensor([2.0, -2.0, 1.0, -1.0], device=device).expand(1, SIDE**2, CHANNELS)
    constants = dict(
        pooled_projections=torch.zeros(1, WIDTH, device=device),
        img_ids=torch.cartesian_prod(*map(torch.arange, (1, SIDE, SIDE))).float().to(device),
        txt_ids=torch.zeros(WORDS, 3, device=device),
    )
    optimiser = torch.optim.AdamW([x for x in model.to(device).parameters() if x.requires_grad], rate)
    losses = []
    for step in range(STEPS):
        prompt, picture = prompts[step % 2], (colour * (-1) ** step).roll(seed, -1)
        noise, time = torch.randn(picture.shape).to(device), torch.randn(1).sigmoid().to(device)
        with torch.autocast(device, torch.bfloat16):
            velocity = model(picture.lerp(noise, time), prompt, timestep=time, **constants).sample
        loss = F.mse_loss(velocity.float(), noise - picture)
        optimiser.zero_grad()
        loss.backward()
        optimiser.step()
        losses.append(loss.item())
    return torch.tensor(losses)


@pytest.fixture(scope="module")
def pretrained(device):
    """One block of each kind, and one head. A LoRA could not do much with random weights."""
    torch.manual_seed(0)
    model = diffusers.FluxTransformer2DModel(
        in_channels=CHANNELS,
        num_layers=1,
        num_single_layers=1,
        num_attention_heads=1,
        attention_head_dim=WIDTH,
        joint_attention_dim=WIDTH,
        pooled_projection_dim=WIDTH,
        axes_dims_rope=(8, 12, 12),
    )
    train(model, device, 3e-3, seed=0)
    return model


def fine_tune(pretrained, lora, device):
    """On other prompts and pictures. With `lora`, only updates of attention's projections train."""
    torch.manual_seed(0)
    model = copy.deepcopy(pretrained).requires_grad_(not lora)
    for name, module in list(model.named_modules()):
        if lora and ".attn." in name and isinstance(module, torch.nn.Linear):
            model.set_submodule(name, LoRA(module))
    return train(model, device, 3e-3 if lora else 5e-4, seed=1)


@pytest.mark.parametrize("lora", [False, True], ids=["full", "lora"])
def test_a_hundred_steps_follow_sdpas_loss_curve(pretrained, lora, device, monkeypatch):
    theirs = fine_tune(pretrained, lora, device)
    with only_our_kernels() as calls, tt.patch_sdpa():
        ours = fine_tune(pretrained, lora, device)

    assert served(calls) == {"flash_attn": BLOCKS * STEPS, "flash_attn_backward": BLOCKS * STEPS}
    assert ours[-10:].mean() < ours[:10].mean() / 5
    assert distance(ours, theirs) < TOLERANCE

    # The other weights could do all the learning, and then any gradient of attention's would pass.
    sdpa = F.scaled_dot_product_attention
    monkeypatch.setattr(F, "scaled_dot_product_attention", lambda query, **others: sdpa(query.detach(), **others))
    assert distance(fine_tune(pretrained, lora, device), theirs) > 3 * TOLERANCE
