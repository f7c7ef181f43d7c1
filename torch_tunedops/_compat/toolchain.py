"""What the kernels need from the installation, and what to tell a user who lacks it.

pip is asked for no Triton and for no release of torch, because it would overwrite a vendor's build to provide one. So
both are checked here, before any other module of the package is imported.
"""

from __future__ import annotations

import errno
import importlib
import sys

import torch

from torch_tunedops._compat import absent

_OLDEST_TORCH, _OLDEST_TRITON = (2, 11), (3, 6)


def _release(version: str) -> tuple[int, ...]:
    """A vendor's "3.6.0a0+git1f2e" counts as 3.6."""
    return tuple(map(int, version.split(".")[:2]))


def _how_to_get_triton() -> str:
    if sys.platform == "win32":
        return "install the release of triton-windows that goes with this torch, such as 3.6 for torch 2.11"
    if torch.version.hip or torch.version.xpu:
        vendor = "ROCm" if torch.version.hip else "XPU"
        return f"install torch for {vendor} again, which brings its own Triton (`pip install triton` would damage that)"
    if torch.version.cuda:
        pinned = f"torch=={torch.__version__.partition('+')[0]}"
        return f"run `pip uninstall triton` and then `pip install {pinned}`, which brings the release that it goes with"
    return "install a build of torch for your GPU, which on Linux brings its own Triton"


def _how_to_get_a_compiler() -> str:
    if sys.platform == "win32":
        return "triton-windows has a C compiler, but an embedded Python needs the folders `include` and `libs` added"
    return "install a C compiler and Python's headers, such as Debian's gcc and python3-dev, or set CC"


def _import_triton() -> tuple[str | None, str | None]:
    """Return Triton's version if it has one, and what keeps us from using it if anything."""
    try:
        version = str(importlib.import_module("triton").__version__)
        if _release(version) >= _OLDEST_TRITON:
            return version, None
        fault = f"Triton {version} is older than {'.'.join(map(str, _OLDEST_TRITON))}"
    except Exception as error:
        if not isinstance(error, ImportError):  # PyTorch imports it in passing, and expects no other error.
            sys.modules["triton"] = None  # type: ignore[assignment]
        missing = isinstance(error, ModuleNotFoundError) and error.name == "triton"
        version, fault = None, "Triton is not installed" if missing else f"Triton fails to import ({error!r})"
    return version, f"{fault}: {_how_to_get_triton()}"


def gpu_fault() -> str | None:
    """Say why Triton can launch nothing on a GPU here, and what to do about it. None if it can.

    Starting its driver builds a C module, unless that is in its cache. So this tries whichever compiler it would use.
    """
    if TRITON_FAULT is not None:
        return TRITON_FAULT
    try:
        _ = importlib.import_module("triton").runtime.driver.active
    except Exception as error:
        cause = f"{type(error).__name__}: {' '.join(str(error).split())[:120]}"
        unwritable = getattr(error, "errno", None) in (errno.EACCES, errno.EROFS, errno.ENOSPC)
        advice = "set TRITON_CACHE_DIR to a writable folder" if unwritable else _how_to_get_a_compiler()
        return f"Triton cannot build its driver ({cause}): {advice}"
    return None


if _release(torch.__version__) < _OLDEST_TORCH:
    raise ImportError(
        f"torch_tunedops needs torch {'.'.join(map(str, _OLDEST_TORCH))} or later, but this is {torch.__version__}. "
        "Upgrade it from where you installed it, so that you keep the build for your GPU."
    )

TRITON_VERSION, TRITON_FAULT = _import_triton()
TRITON_RELEASE = _release(TRITON_VERSION or "0.0")
if TRITON_FAULT is not None:
    absent.install()
