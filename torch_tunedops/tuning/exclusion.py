"""Keep two searches from timing on one GPU at once, whichever threads or processes they run in."""

from __future__ import annotations

import contextlib
import re
import tempfile
from collections.abc import Iterator
from pathlib import Path

import filelock
import torch

from torch_tunedops.tuning.progress import logger, summarise


def lock_folder() -> Path:
    """Not the cache's folder: processes that share a GPU need not share a cache."""
    return Path(tempfile.gettempdir())


@contextlib.contextmanager
def exclusive(device: torch.device, timeout: float) -> Iterator[None]:
    """Hold the device's lock, or go without where there can be none. Raises `TimeoutError`."""
    with contextlib.ExitStack() as stack:
        try:
            path = lock_folder() / f"torch_tunedops-{_name(device)}.lock"
            stack.enter_context(filelock.FileLock(path, timeout=timeout, mode=0o666))
        except filelock.Timeout:
            raise TimeoutError(f"another search has kept {device} for over {timeout:g} s") from None
        except (OSError, NotImplementedError) as error:
            logger.debug("timing on %s without its lock: %s", device, summarise(error))
        yield


def _name(device: torch.device) -> str:
    """An index will not do for a GPU, since each process may number them differently."""
    name = torch.cuda.get_device_properties(device).uuid if device.type == "cuda" else device
    return re.sub(r"\W", "-", str(name))
