"""A public op. Each call goes to its opaque twin, to its autograd function, or to PyTorch's ops."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any

import torch

from torch_tunedops._compat import pytorch
from torch_tunedops.arch import detect
from torch_tunedops.library import dispatch_keys, gradients, transforms
from torch_tunedops.library.batching import Batch
from torch_tunedops.library.checks import Arguments
from torch_tunedops.library.opaque import OpaqueOp
from torch_tunedops.library.sharding import Split
from torch_tunedops.runtime.layout import FLOATS, Layout, with_strides


class Op(OpaqueOp):
    """It stands for `reference`, which must be differentiable any number of times. It has one result.

    Attributes:
        backward: takes the result's gradient, the arguments, and which of them need a gradient. Autograd sums and casts
            what it returns. With none, a call with gradients runs `reference`, unless the op has its own `train`.
        public: the op in `torch.ops.tuned`, once it is registered. `opaque` is its twin `_<name>_infer`.
    """

    backward: Callable[..., Sequence[torch.Tensor | None]] | None = None
    public: Any

    def __init__(self) -> None:
        super().__init__()
        arguments = pytorch.parse_schema(self.schema).arguments
        self._defaults = {x.name: x.default_value for x in arguments}
        self._positional = tuple(x.default_value for x in arguments if not x.kwarg_only)
        self._keywords = {x.name: x.default_value for x in arguments if x.kwarg_only}

    def unread(self, args: Sequence[Any], needed: Sequence[bool]) -> Collection[int]:
        """Give the places of the arguments whose values `backward` does not read. They are not kept for it."""
        return ()

    def train(self, *args: Any) -> torch.Tensor:
        """Run a call with gradients."""
        if self.backward is None:
            return self._by_reference("the op has no backward kernel", args)
        return self._function.apply(*args)

    def per_sample(self, *args: Any) -> torch.Tensor:
        """Run a call under `vmap(grad(...))`."""
        return self._recomputing(*args)

    def autocast(self, dtype: torch.dtype, *args: Any, **kwargs: Any) -> Sequence[Any]:
        """Return the arguments as autocast to `dtype` should pass them on."""
        return args

    def vmap(self, batch: Batch) -> torch.Tensor:
        """Run a batch of calls. A rule that makes them one call is faster."""
        return batch.one_by_one()

    def decomposition(self, arguments: Arguments, batched: frozenset[str]) -> Callable[..., torch.Tensor] | None:
        """Where `vmap` has no dim for a batch of some argument, return the op in terms of others that have."""
        return None

    def sharding(self, arguments: Arguments, shape: Sequence[int]) -> Sequence[Split]:
        """List the ways to divide a call on DTensors, whose result has `shape`. With none, every rank does it all."""
        return ()

    @property
    def opaque_schema(self) -> str:
        """The same arguments, all by position and with no defaults."""
        parameters = self.schema.partition("(")[2].rpartition(") -> ")[0].split(", ")
        return f"_{self.name}_infer({', '.join(x.partition('=')[0] for x in parameters if x != '*')}) -> Tensor"

    def bind(self, overload: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Arguments:
        """Name the arguments of a call of the op or of its twin, and fill in the defaults."""
        names = self._defaults if overload is self.public else self.parameters
        return {**self._defaults, **dict(zip(names, args, strict=False)), **kwargs}

    def layout(self, arguments: Arguments) -> Layout:
        """Check the named arguments, and describe the result."""
        return self.outputs(*(arguments[name] for name in self.parameters))[0]

    def cast(self, dtype: torch.dtype, *args: Any, **kwargs: Any) -> tuple[Sequence[Any], dict[str, Any]]:
        """Apply `autocast` to a call as the schema allows it."""
        found, count = self.autocast(dtype, *self._filled(args, kwargs)), len(self._positional)
        return found[:count], dict(zip(self._keywords, found[count:], strict=True))

    def route(self, keys: Any, *args: Any, **kwargs: Any) -> torch.Tensor:
        """The public op's kernel. Compilers trace through it, so its choice must hold for every run of one graph."""
        args = self._filled(args, kwargs)
        eager = keys.raw_repr() in dispatch_keys.EAGER
        if not eager:
            if rule := dispatch_keys.subclass_rule(args):
                return rule(self.public, *args)
            if any(isinstance(x, torch.Tensor) and (x.is_nested or x.layout != torch.strided) for x in args):
                self.dispatcher.fallback("the kernels take no sparse or nested tensors")
                return self.reference(*args)
            if torch.compiler.is_exporting() and any(map(_defeats_aotinductor, args)):
                return with_strides(self.reference(*args), self.outputs(*args)[0].strides)
        if pytorch.is_transformed() or (torch.is_grad_enabled() and pytorch.any_requires_grad(*args)):
            return self.differentiable(*args)
        return self.run(*args) if eager else self.opaque(*args)

    def differentiable(self, *args: Any) -> torch.Tensor:
        if transforms.wants_per_sample_gradients():
            self.outputs(*args)
            return self.per_sample(*args)
        reason = self.obstacle_to_training(*args)
        return self.train(*args) if reason is None else self._by_reference(reason, args)

    def obstacle_to_training(self, *args: Any, **kwargs: Any) -> str | None:
        if pytorch.is_transformed():
            return "the call is under forward-mode AD or a torch.func transform"
        for x in args:
            if isinstance(x, torch.Tensor) and x.dtype not in FLOATS:
                return f"the kernels take float16, bfloat16 and float32, not {x.dtype}"
        return detect(args[0].device).obstacle

    def _by_reference(self, reason: str, args: Sequence[Any]) -> torch.Tensor:
        strides = self.outputs(*args)[0].strides
        if pytorch.is_transformed():
            transforms.keep_tangents_out_of_graphs()
            self.dispatcher.fallback(reason)
        elif not torch.compiler.is_exporting():  # An exported graph of PyTorch's ops should not need this package.
            torch.ops.tuned._report_fallback.default(args[0], self.name, reason)
        return with_strides(self.reference(*args), strides)

    def _filled(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Any, ...]:
        """PyTorch passes by name only what cannot be passed by position, and leaves defaults out."""
        return *args, *self._positional[len(args) :], *(self._keywords | kwargs).values()

    @functools.cached_property
    def _function(self) -> Any:
        assert self.backward is not None
        return gradients.function(type(self).__name__, self.opaque, self.reference, self.backward, self.unread)

    @functools.cached_property
    def _recomputing(self) -> Callable[..., torch.Tensor]:
        return transforms.recomputing(self.opaque)


def _defeats_aotinductor(argument: Any) -> bool:
    """A package keeps a custom op's numbers in JSON, which has no infinity, and cannot always pass a symbolic one."""
    symbolic = isinstance(argument, torch.SymInt | torch.SymFloat | torch.SymBool)
    return symbolic or (isinstance(argument, float) and not math.isfinite(argument))
