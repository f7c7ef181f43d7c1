"""Speed Triton's interpreter up, by dropping work that has no effect or is repeated, and mend its fp8."""

import functools
import inspect
from dataclasses import replace

import numpy as np
import torch
import triton.language as tl
from triton.runtime import interpreter


def speed_up():
    _skip_unreported_overflow_checks()
    _patch_language_once_per_launch()
    _list_members_once()
    _share_types()
    _widen_floats_by_table()


def round_e4m3_as_a_gpu_does():
    """The interpreter loses the carry into the exponent, and so rounds 1.99 to 1."""
    convert = interpreter._convert_float

    def rounded(data, source, target, mode):
        if (source, target) != (tl.float32, tl.float8e4nv):
            return convert(data, source, target, mode)
        return torch.tensor(data).clamp(-448, 448).to(torch.float8_e4m3fn).view(torch.uint8).numpy()

    interpreter._convert_float = rounded


def _skip_unreported_overflow_checks():
    """Each integer operation is repeated in int64, for an assertion that is dropped unless `debug` is on."""
    builder = interpreter.interpreter_builder
    builder.options = replace(builder.options, sanitize_overflow=builder.options.debug)


def _patch_language_once_per_launch():
    """Each call of a device function patches all of `triton.language` again, though a patch lasts for the launch."""
    patch, restore, scopes = interpreter._patch_lang, interpreter._LangPatchScope.restore, {}

    def patch_once(function):
        if function.__module__ not in scopes:
            scopes[function.__module__] = patch(function)
        return scopes[function.__module__]

    def restore_and_forget(scope):
        scopes.clear()
        restore(scope)

    interpreter._patch_lang, interpreter._LangPatchScope.restore = patch_once, restore_and_forget


def _list_members_once():
    @functools.cache
    def builtins(package):
        return [name for name, member in inspect.getmembers(package) if tl.core.is_builtin(member)]

    def patch(package, builder, scope):
        for name in builtins(package):
            if tl.core.is_builtin(member := getattr(package, name)):
                interpreter._patch_attr(package, name, member, builder, scope)

    interpreter._patch_builtin = patch


def _share_types():
    """Each operation builds and names the type and the shape of every value anew. None of them is ever changed."""
    new_block, new_tensor, find_dtype = tl.block_type.__init__, tl.tensor.__init__, interpreter._get_np_dtype
    blocks, tensors, dtypes = {}, {}, {}

    def block(self, element_ty, shape):
        if (key := (_name(element_ty), *[getattr(size, "value", size) for size in shape])) not in blocks:
            new_block(self, element_ty, shape)
            blocks[key] = dict(vars(self))
        vars(self).update(blocks[key])

    def tensor(self, handle, type):
        if (key := _name(type)) not in tensors:
            new_tensor(self, None, type)
            tensors[key] = dict(vars(self))
        vars(self).update(tensors[key], handle=handle)

    def numpy_dtype(type):
        if type.name not in dtypes:
            dtypes[type.name] = find_dtype(type)
        return dtypes[type.name]

    tl.block_type.__init__, tl.tensor.__init__, interpreter._get_np_dtype = block, tensor, numpy_dtype


def _name(type):
    """A pointer's own name does not say whether it is constant."""
    return type.name, getattr(type.scalar, "const", None)


def _widen_floats_by_table():
    convert = interpreter._convert_float

    @functools.cache
    def table(source, target, mode):
        bits = source.primitive_bitwidth
        return convert(np.arange(2**bits, dtype=f"uint{bits}"), source, target, mode)

    def look_up(data, source, target, mode):
        if source.primitive_bitwidth > 16:
            return convert(data, source, target, mode)
        return table(source, target, mode).take(data.view(f"uint{source.primitive_bitwidth}"))

    interpreter._convert_float = look_up
