"""diffusers and transformers look for a package once, and remember. This has them look again, and imports neither."""

from __future__ import annotations

import importlib
import sys
from collections.abc import Mapping
from importlib import metadata
from typing import Any

from torch_tunedops.integrations.stand_ins import sage


def look_for_flash_attn() -> None:
    used = ("flash_attn_func", "flash_attn_varlen_func", "_wrapped_flash_attn_forward", "_wrapped_flash_attn_backward")
    module, names = "flash_attn.flash_attn_interface", {name: name for name in used}
    _tell_diffusers("flash_attn", "_CAN_USE_FLASH_ATTN", "_REQUIRED_FLASH_VERSION", module, names)
    names = {"flash_attn_3_func": "flash_attn_func", "flash_attn_3_varlen_func": "flash_attn_varlen_func"}
    _tell_diffusers("flash_attn_3", "_CAN_USE_FLASH_ATTN_3", "", "flash_attn_interface", names)
    _tell_transformers()


def look_for_sageattention() -> None:
    names = {name: name for name in sage.__all__}
    _tell_diffusers("sageattention", "_CAN_USE_SAGE_ATTN", "_REQUIRED_SAGE_VERSION", "sageattention", names)


def _globals(module: str) -> dict[str, Any]:
    """A module that is still being imported lacks the names for which it has not looked yet."""
    return getattr(sys.modules.get(module), "__dict__", {})


def _tell_diffusers(package: str, switch: str, required: str, module: str, names: Mapping[str, str]) -> None:
    """`switch`, `required` and the keys of `names` are globals of diffusers' dispatcher."""
    checks, dispatch = _globals("diffusers.utils.import_utils"), _globals("diffusers.models.attention_dispatch")
    if f"_{package}_available" not in checks:
        return
    usable, version = checks["_is_package_available"](package)
    checks |= {f"_{package}_available": usable, f"_{package}_version": version}
    _forget(checks, f"is_{package}_")
    if switch not in dispatch:
        return
    if usable and required in dispatch:
        usable = checks[f"is_{package}_version"](">=", dispatch[required])
    try:
        # Without the package, the functions stay for the models that were set to them, as any imported name does.
        if usable:
            dispatch |= {theirs: getattr(importlib.import_module(module), name) for theirs, name in names.items()}
    except Exception:  # The real package may have been built for another torch.
        usable = False
    dispatch[switch] = usable


def _tell_transformers() -> None:
    checks = _globals("transformers.utils.import_utils")
    _forget(checks, "is_flash_attn", "_package_distribution_mapping")
    if (mapping := checks.get("PACKAGE_DISTRIBUTION_MAPPING")) is not None:  # Earlier releases fill it on import.
        mapping.update(metadata.packages_distributions())
    loader = _globals("transformers.modeling_flash_attention_utils")
    if loader.get("_loaded_implementation") in ("flash_attention_2", "flash_attention_3"):
        loader["_loaded_implementation"] = None


def _forget(names: dict[str, Any], *prefixes: str) -> None:
    for name, function in list(names.items()):
        if name.startswith(prefixes) and hasattr(function, "cache_clear"):
            function.cache_clear()
