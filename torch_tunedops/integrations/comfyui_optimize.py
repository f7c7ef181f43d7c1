"""A ComfyUI node that does for ComfyUI's models what `tt.optimize` does for diffusers'.

A patcher's clones share their modules. So a block has our `forward` only while this clone's model is being called, and
the weights are never touched: they are inputs of the graphs, whatever a loader or a LoRA has made of them.
"""

from __future__ import annotations

import contextlib
from collections.abc import Hashable, Mapping
from types import MethodType
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import nn

from torch_tunedops._compat import calling
from torch_tunedops._settings import parse_tolerance
from torch_tunedops.integrations import comfyui_fp8
from torch_tunedops.integrations.comfyui_attention import (
    ATTENTION,
    OVERRIDE,
    TOLERANCE_WIDGET,
    AttentionOverride,
    TunedAttention,
)
from torch_tunedops.optimization.adapters import has_own_forward, is_traced
from torch_tunedops.optimization.api import check_arguments, gpu_obstacle
from torch_tunedops.optimization.blocks import blocks_of, kind_of
from torch_tunedops.optimization.fitting import counted
from torch_tunedops.optimization.graphs import Graphs, compiles_on, graphs_for
from torch_tunedops.tuning.progress import logger

_KEY = "tunedops"
_BEFORE_SAMPLING, _AROUND_MODEL = "on_pre_run", "apply_model"

_OPTIONS = (("attention_precision", "exact"), ("attention_tolerance", 0.0))
"""The override has the widgets' values, and knows which calls forbid them. So the backend keeps all others exact."""

_OUTSIDE_BLOCKS = frozenset(
    {"dit", "double_block", "noise_refiner", "post_input"}
    | {"emb_patch", "forward_timestep_embed_patch", "input_block_patch", "input_block_patch_after_skip"}
    | {"output_block_patch"}
)
"""The kinds of patches that ComfyUI runs between blocks, or around one."""

_graphs: WeakKeyDictionary[nn.Module, set[Graphs]] = WeakKeyDictionary()
"""ComfyUI makes a new clone whenever a widget upstream changes, so graphs stay for as long as the loaded model."""


class TunedOptimize:
    """The node: it takes a model, and returns a copy that has compiled blocks and our attention."""

    CATEGORY = "advanced/model"
    DESCRIPTION = "Compiles the model's blocks, and runs its attention on autotuned kernels. The first steps are slow."
    FUNCTION = "patch"
    RETURN_TYPES = ("MODEL",)

    @classmethod
    def INPUT_TYPES(cls) -> dict[str, Any]:
        precision = "fp8 and int8 allow attention in 8 bits where that is faster. The loader sets the weights' dtype."
        return {
            "required": {
                "model": ("MODEL",),
                "precision": (["exact", "fp8", "int8"], {"default": "exact", "tooltip": precision}),
                "compile": ("BOOLEAN", {"default": True, "tooltip": "If off, only the attention changes."}),
            },
            "optional": TOLERANCE_WIDGET,
        }

    def patch(
        self, model: Any, precision: str = "exact", compile: bool = True, attention_tolerance: float = 0.0
    ) -> tuple[Any]:
        check_arguments(precision, compile)
        tolerance = parse_tolerance(attention_tolerance)
        if not (isinstance(getattr(model, "model", None), nn.Module) and hasattr(model, "clone")):
            raise TypeError(f"model must be a MODEL from one of ComfyUI's loaders, but is a {type(model).__name__}")
        if not hasattr(model, "add_wrapper_with_key"):
            raise TypeError(f"model is a {type(model).__name__} that takes no wrappers: update ComfyUI")
        if obstacle := gpu_obstacle():
            logger.warning("Tuned Optimize changes nothing, because %s", obstacle)
            return (model.clone(),)

        (patched,) = TunedAttention().patch(model, precision, tolerance)
        patched.remove_callbacks_with_key(_BEFORE_SAMPLING, _KEY)
        patched.remove_wrappers_with_key(_AROUND_MODEL, _KEY)
        if compile:
            wrapper = _Wrapper((precision, tolerance))
            patched.add_callback_with_key(_BEFORE_SAMPLING, _KEY, wrapper.survey)
            patched.add_wrapper_with_key(_AROUND_MODEL, _KEY, wrapper)
        return (patched,)


class _Wrapper:
    """What ComfyUI calls in place of the model's `apply_model`."""

    def __init__(self, widgets: Hashable) -> None:
        self._widgets, self._log = widgets, _Log()
        self._blocks: WeakKeyDictionary[nn.Module, list[_Block]] = WeakKeyDictionary()

    def __deepcopy__(self, memo: object) -> _Wrapper:
        """Nodes copy the sampler's options, which hold us. That must not copy the blocks' weights."""
        return self

    def survey(self, patcher: Any) -> None:
        """Find the blocks as sampling starts: by then, later nodes have had their say, and may have replaced some."""
        model, denoiser = patcher.model, getattr(patcher.model, "diffusion_model", None)
        self._blocks[model] = []
        if patcher.get_wrappers(_AROUND_MODEL, "torch.compile") or any(map(calling.is_compiled, model.modules())):
            self._log.once("compiles nothing, because another node compiles this model")
        elif not isinstance(denoiser, nn.Module) or (modules := blocks_of(denoiser)) == [denoiser]:
            self._log.once("compiles nothing, because it finds no repeated blocks in this model")
        else:
            reader = comfyui_fp8.Reader()
            self._blocks[model] = [_Block(module, self._widgets, reader, self._log) for module in modules]
            _graphs.setdefault(model, set()).update(block.graphs for block in self._blocks[model])
            self._log.once(f"found {counted(modules)} to compile")

    def __call__(self, executor: Any, *args: Any, **kwargs: Any) -> Any:
        options = args[5] if len(args) > 5 else kwargs.get("transformer_options", {})
        if reason := _foreign_code(options):
            self._log.once(f"runs the blocks uncompiled, because {reason}")
            return executor(*args, **kwargs)
        with contextlib.ExitStack() as undo:
            for block in self._blocks.get(executor.class_obj, ()):
                if has_own_forward(block.module):
                    _lend(undo, block.module, forward=block.forward)
                else:
                    self._log.once("leaves a block as it is if another node has replaced its forward")
            return executor(*args, **kwargs)


def _foreign_code(options: Mapping[str, Any]) -> str | None:
    """Other nodes' code reads the step and the block's number, and keeps state. A graph would serve one call."""
    override = options.get(OVERRIDE)
    if override is not None and not (isinstance(override, AttentionOverride) and override.earlier is None):
        return "another node overrides attention"
    patches = {name for key in ("patches", "patches_replace") for name, found in options.get(key, {}).items() if found}
    inside = patches - _OUTSIDE_BLOCKS
    return f"another node has added the patch {min(inside)}" if inside else None


class _Block:
    """Runs one block compiled or, for as long as its layers rule that out, as ComfyUI would."""

    def __init__(self, module: nn.Module, widgets: Hashable, reader: comfyui_fp8.Reader, log: _Log) -> None:
        self.module, self._reader, self._log = module, reader, log
        self._layers = list(module.modules())[1:]
        self._is_stock = all(map(_has_stock_forward, module.modules()))
        self._is_unets = (type(module).__module__, type(module).__name__) == (ATTENTION, "BasicTransformerBlock")
        kind = kind_of(module), frozenset(map(type, self._layers)), widgets
        # ComfyUI's blocks add to their inputs in place, so one that failed halfway could not be run again.
        self.graphs = graphs_for(type(module).__name__, kind, _OPTIONS, whole=True)

    def forward(self, /, *args: Any, **kwargs: Any) -> Any:
        own = type(self.module).forward
        if is_traced():
            return own(self.module, *args, **kwargs)
        first = next((x for x in (*args, *kwargs.values()) if torch.is_tensor(x) and x.is_floating_point()), None)
        options = kwargs.get("transformer_options") or {}  # A wrapper inside ours may have added to them.
        found = _foreign_code(options) or ("it is given no tensor" if first is None else self._fp8_linears(first))
        if isinstance(found, str):
            self._log.once(f"runs a block uncompiled while {found}")
            return own(self.module, *args, **kwargs)
        if options and self._is_unets and self._is_stock:
            # This class looks up patches by its own position, which would give each block a graph. It has none here.
            kwargs["transformer_options"] = {key: x for key, x in options.items() if key == OVERRIDE}
        with contextlib.ExitStack() as undo:
            for layer, plain in found.items():
                _lend(undo, layer, forward=MethodType(comfyui_fp8.forward, layer), tunedops_plain=plain)
            return self.graphs.run(own, own, self.module, *args, **kwargs)

    def _fp8_linears(self, input: torch.Tensor) -> dict[nn.Module, comfyui_fp8.Plain] | str:
        """Look at the layers as they are now, and return those in fp8 or the reason for not compiling.

        ComfyUI offloads layer by layer, so no two blocks need be alike. And a graph would not overlap the copies.
        """
        if not compiles_on(input.device):
            return f"it is on {input.device}, where our kernels do not run"
        found = {}
        for layer in self._layers:
            tensors = calling.own_tensors(layer)
            if any(x.device != input.device for x in tensors.values()):
                return "some of its weights are offloaded"
            if getattr(layer, "weight_function", None) or getattr(layer, "bias_function", None):
                return "its weights are patched in each call, as with a LoRA on offloaded layers"
            if calling.has_hooks(layer) or not has_own_forward(layer):
                return "another node has hooked one of its layers"
            if (plain := self._reader.read(layer, tensors, input.dtype)) is not None:
                found[layer] = plain
            elif any(map(comfyui_fp8.is_subclass, tensors.values())):
                return "its weights are quantised in a form that the node does not know"
        return found


def _has_stock_forward(module: nn.Module) -> bool:
    """Another node's `forward` may read any of the options."""
    return str(getattr(type(module).forward, "__module__", None)).partition(".")[0] in ("comfy", "torch")


def _lend(undo: contextlib.ExitStack, module: nn.Module, **attributes: Any) -> None:
    """Give a module attributes until `undo` is closed. What another node puts in their place meanwhile stays."""
    state = vars(module)
    before = {name: state[name] for name in attributes if name in state}

    @undo.callback
    def take_back() -> None:
        for name, lent in attributes.items():
            if state.get(name) is lent:
                del state[name]
                if name in before:
                    state[name] = before[name]

    state.update(attributes)


class _Log:
    """ComfyUI shows its log from INFO on."""

    def __init__(self) -> None:
        self._said: set[str] = set()

    def once(self, text: str) -> None:
        if text not in self._said:
            self._said.add(text)
            logger.info("Tuned Optimize %s", text)
