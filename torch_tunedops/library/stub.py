"""Share a process with the C++ stub, which registers the same ops for programs that have no Python.

A stub that is loaded after this package registers nothing. One that came before keeps its schemas, since an op cannot
be defined twice, and withdraws its kernels.
"""

from __future__ import annotations

from collections.abc import Sequence

import torch

from torch_tunedops._compat import pytorch


def define(library: torch.library.Library, schema: str, tags: Sequence[torch.Tag]) -> str:
    """Define an op that has no kernels yet, or take it over from the stub. Returns its name."""
    name = schema.partition("(")[0]
    release = getattr(torch.ops.tuned_stub, f"release_{name}", None)
    if release is None:
        return library.define(schema, tags=tuple(tags))
    theirs, ours = pytorch.schema_of(getattr(torch.ops.tuned, name).default), pytorch.parse_schema(f"tuned::{schema}")
    if str(theirs) != str(ours):
        raise ImportError(f"the C++ stub in this process defines {theirs}, not {ours}: build it from this release")
    release()
    return name
