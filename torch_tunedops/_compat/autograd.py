"""Carry what is in force during a forward pass to the work that autograd later does for it.

That work, the backward pass and a checkpoint's second forward pass, may run on another thread and after the caller's
`with` blocks have ended. PyTorch hands on only its own state, so ours is left on the objects that it will run.
"""

from __future__ import annotations

import sys
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack
from typing import Any

import torch
from torch._C import _autograd, _current_autograd_node, _is_fwd_grad_enabled  # type: ignore[attr-defined]
from torch.autograd.function import BackwardCFunction
from torch.utils.checkpoint import _CheckpointFrame

Restore = Callable[[], AbstractContextManager[object]]

carried: list[Callable[[], Restore]] = []
"""Each notes some state in a checkpoint's first pass, and returns what puts that in force again for the second."""

backward_pass = torch._C._current_graph_task_id
"""Numbers the backward pass that this thread is in, or gives -1."""

_top_hooks = _autograd._top_saved_tensors_default_hooks
_MARK = "_tunedops_state"


def is_recording() -> bool:
    """Say whether this thread may be inside a checkpoint or the `forward` of an autograd function."""
    return _top_hooks(True) is not None or _in_function()


def leave(state: object) -> None:
    """Leave `state` on each checkpoint and autograd function around the caller that has none yet."""
    for checkpoint in _checkpoints():
        if not hasattr(checkpoint, _MARK):
            setattr(checkpoint, _MARK, state)
            checkpoint.recompute_fn = _restoring(checkpoint.recompute_fn)
    for ctx in _functions():
        if hasattr(ctx, _MARK):
            break  # So have those around it.
        setattr(ctx, _MARK, state)
        if hasattr(ctx, "run_function"):  # A reentrant checkpoint.
            ctx.run_function = _restoring(ctx.run_function)


def left() -> Any:
    """Return the state that was left on the autograd function whose `backward` is running, or None."""
    node = _current_autograd_node()
    return None if node is None else getattr(node, _MARK, None)


def is_training() -> bool:
    """Say whether a call serves a backward pass even if it needs no gradients itself, as in a checkpoint."""
    if _top_hooks(True) is not None and _checkpoint_hooks():
        return True
    # `needs_input_grad` is set under `no_grad` too, but then the function is not linked into a graph.
    return left() is not None or (_in_function() and any(ctx.next_functions for ctx in _functions()))


def _restoring(function: Callable[..., Any]) -> Callable[..., Any]:
    restores = [note() for note in carried]

    def restored(*args: Any, **kwargs: Any) -> Any:
        with ExitStack() as stack:
            for restore in restores:
                stack.enter_context(restore())
            return function(*args, **kwargs)

    return restored


def _in_function() -> bool:
    """Only an autograd function's `forward` and inference mode turn forward-mode AD off."""
    return not (_is_fwd_grad_enabled() or torch.is_inference_mode_enabled())


def _functions() -> Iterator[Any]:
    """Yield the `ctx` of each autograd function whose `forward` is running, the innermost first."""
    frame = sys._getframe() if _in_function() else None
    while frame is not None:
        code = frame.f_code
        # Reading a frame's variables is slow, so only the likely frames are read.
        first = code.co_varnames[0] if code.co_argcount else "self"
        likely = first == "ctx" or (code.co_name == "forward" and first != "self")
        if likely and isinstance(ctx := frame.f_locals.get(first), BackwardCFunction):
            yield ctx
        frame = frame.f_back


def _checkpoint_hooks() -> list[Any]:
    """List the hooks that pack saved tensors for either pass of the open checkpoints that are not reentrant."""
    stack = []
    while (hooks := _top_hooks(True)) is not None:  # Only the top of the stack can be read.
        stack.append(hooks)
        _autograd._pop_saved_tensors_default_hooks()
    for hooks in reversed(stack):
        _autograd._push_saved_tensors_default_hooks(*hooks)
    return [pack for pack, _ in stack if getattr(pack, "__module__", None) == _CheckpointFrame.__module__]


def _checkpoints() -> Iterator[Any]:
    """Yield each such checkpoint that is in its first pass. Its hook holds it in a closure."""
    for pack in _checkpoint_hooks():
        contents = (cell.cell_contents for cell in pack.__closure__ or ())
        yield from (x for x in contents if isinstance(x, _CheckpointFrame))
