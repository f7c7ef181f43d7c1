"""Halve the time that Triton's interpreter takes, by dropping work that has no effect."""

from dataclasses import replace

from triton.runtime import interpreter


def speed_up():
    _skip_unreported_overflow_checks()
    _patch_language_once_per_launch()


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
