"""Autotuned Triton kernels for PyTorch. Importing this registers `torch.ops.tuned.*` and touches no GPU and no file."""

from torch_tunedops._compat import toolchain as _toolchain  # noqa: F401  # First: the others import Triton.
from torch_tunedops._settings import settings
from torch_tunedops._trace import trace
from torch_tunedops._version import __version__
from torch_tunedops.autotune import max_autotune
from torch_tunedops.compiler.decisions import rewrites
from torch_tunedops.integrations import dtensor as _dtensor
from torch_tunedops.integrations import transformers as _transformers
from torch_tunedops.integrations.sdpa import patch_sdpa
from torch_tunedops.integrations.stand_ins.patches import patch_flash_attn, patch_sageattention
from torch_tunedops.library import registry as _registry
from torch_tunedops.library import sites as _sites
from torch_tunedops.ops.attention.flash_attn_api import flash_attn_func, flash_attn_varlen_func
from torch_tunedops.ops.attention.functional import scaled_dot_product_attention
from torch_tunedops.optimization.api import optimize
from torch_tunedops.quantization.model import quantize

_dtensor.register()
_registry.register_flop_formulas()
_sites.register()
_transformers.register()

__all__ = [
    "__version__",
    "flash_attn_func",
    "flash_attn_varlen_func",
    "max_autotune",
    "optimize",
    "patch_flash_attn",
    "patch_sageattention",
    "patch_sdpa",
    "quantize",
    "rewrites",
    "scaled_dot_product_attention",
    "settings",
    "trace",
]
