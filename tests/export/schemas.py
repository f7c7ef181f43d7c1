"""What a process has registered, without importing the package."""

import re
from pathlib import Path

import torch


def registered():
    """Map each op's name to its schema and tags."""
    found = {}
    for name in torch._C._dispatch_get_all_op_names():
        if name.startswith("tuned::"):
            packet, _, overload = name.removeprefix("tuned::").partition(".")
            op = getattr(getattr(torch.ops.tuned, packet), overload or "default")
            found[name] = str(op._schema), sorted(map(str, op.tags))
    return found


def kernel_sources():
    """Return the names of the files that have registered a kernel for any op, whether or not it is the active one."""
    lines = [line for name in registered() for line in torch._C._dispatch_dump(name).splitlines()]
    kernels = [line for line in lines if not line.startswith("debug:")]
    return {Path(path).name for line in kernels for path in re.findall(r"registered at (\S+):\d+", line)}
