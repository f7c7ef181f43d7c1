"""Autotuned Triton kernels for PyTorch. Importing this registers `torch.ops.tuned.*` and touches no GPU and no file."""

import torch_tunedops.ops.matmul.ops
import torch_tunedops.ops.vector.ops  # noqa: F401
from torch_tunedops._settings import settings
from torch_tunedops._trace import trace
from torch_tunedops._version import __version__
from torch_tunedops.compiler.decisions import rewrites
from torch_tunedops.integrations import dtensor as _dtensor
from torch_tunedops.integrations import transformers as _transformers
from torch_tunedops.integrations.sdpa import patch_sdpa
from torch_tunedops.ops import batching as _batching
from torch_tunedops.ops import flops as _flops
from torch_tunedops.ops.attention.functional import scaled_dot_product_attention
from torch_tunedops.ops.attention.variants.functional import flash_attn_func, flash_attn_varlen_func
from torch_tunedops.tuning.autotune import max_autotune

_batching.register()
_dtensor.register()
_flops.register()
_transformers.register()

__all__ = [
    "__version__",
    "flash_attn_func",
    "flash_attn_varlen_func",
    "max_autotune",
    "patch_sdpa",
    "rewrites",
    "scaled_dot_product_attention",
    "settings",
    "trace",
]
