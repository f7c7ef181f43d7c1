"""`patch_flash_attn` and `patch_sageattention`, and the modules and releases that each stands in for."""

from __future__ import annotations

from torch_tunedops.integrations.stand_ins import (
    activations,
    flash2,
    flash2_passes,
    flash3,
    libraries,
    norms,
    padding,
    rotary,
    sage,
)
from torch_tunedops.integrations.stand_ins.packages import Distribution, Module, Patch, StandIn

_KV_CACHE = ["flash_attn_with_kvcache"]
_FLASH_3 = Module([flash3], [*_KV_CACHE, "flash_attn_combine", "get_scheduler_metadata"])

_flash_attn = StandIn(
    Distribution(
        "flash_attn",
        "2.8.3",
        {
            "flash_attn": Module([flash2], _KV_CACHE),
            "flash_attn.flash_attn_interface": Module([flash2, flash2_passes], _KV_CACHE),
            "flash_attn.bert_padding": Module([padding], has_kernels=False),
            "flash_attn.layers": Module(has_kernels=False),
            "flash_attn.layers.rotary": Module([rotary], has_kernels=False),
            "flash_attn.ops": Module(has_kernels=False),
            "flash_attn.ops.activations": Module([activations], has_kernels=False),
            "flash_attn.ops.triton": Module(has_kernels=False),
            "flash_attn.ops.triton.layer_norm": Module([norms], has_kernels=False),
        },
    ),
    Distribution(
        "flash_attn_3",
        "3.0.0",
        {"flash_attn_interface": _FLASH_3, "flash_attn_3": Module(), "flash_attn_3.flash_attn_interface": _FLASH_3},
    ),
    on_change=libraries.look_for_flash_attn,
)
_sageattention = StandIn(
    Distribution("sageattention", "2.2.0", {"sageattention": Module([sage]), "sageattention.core": Module([sage])}),
    on_change=libraries.look_for_sageattention,
)


def patch_flash_attn() -> Patch:
    """Make `import flash_attn` and `import flash_attn_interface` give our functions, installed or not.

    Returns a handle: call its `remove()`, or use it in a `with` block. Patching twice is safe.
    """
    return _flash_attn.open()


def patch_sageattention() -> Patch:
    """Make `import sageattention` give our functions, which run in 8 bits where that is faster.

    Returns a handle: call its `remove()`, or use it in a `with` block. Patching twice is safe.
    """
    return _sageattention.open()
