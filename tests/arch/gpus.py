from triton.backends.compiler import GPUTarget

from torch_tunedops.arch import Arch


def gpu(name, shared_memory=64 * 1024):
    """What `detect` would say of a GPU of this architecture."""
    if name.startswith("sm"):
        return Arch(name, "Card", 8, shared_memory, GPUTarget("cuda", int(name[2:]), 32))
    return Arch(name, "Card", 8, shared_memory, GPUTarget("hip", name, 64 if name.startswith("gfx9") else 32))
