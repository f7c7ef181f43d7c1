"""The ops on `DTensor`s: each rank runs the public op on its shards."""

import importlib

from torch_tunedops.library.imports import when_imported


def register() -> None:
    """Take effect once `torch.distributed.tensor` is imported, which takes a second and which some builds cannot."""
    when_imported("torch.distributed.tensor", lambda: importlib.import_module(f"{__name__}.rules").register())
