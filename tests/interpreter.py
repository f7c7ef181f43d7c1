"""Halve the time that Triton's interpreter takes, by dropping work that has no effect, and mend its fp8."""

from dataclasses import replace

import torch
import triton.language as tl
from triton.runtime import interpreter


def speed_up():
    _skip_unreported_overflow_checks()
    _patch_language_once_per_launch()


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
