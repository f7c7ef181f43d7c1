"""The parameter that holds an 8-bit weight, and that keeps other libraries from taking it for an ordinary one."""

from __future__ import annotations

from typing import Any

import torch

from torch_tunedops._compat.modules import in_dispatch_mode

Tensor = torch.Tensor


class QuantizedWeight(torch.nn.Parameter):
    """To PyTorch's ops and to the compiler, this is a plain 8-bit tensor.

    It is a parameter because offloading leaves buffers on the GPU. It stays frozen, whatever is asked of it.
    """

    def __new__(cls, data: Tensor, requires_grad: bool = False) -> QuantizedWeight:
        return super().__new__(cls, data.detach(), requires_grad=False)

    def __reduce_ex__(self, protocol: Any) -> Any:
        return type(self), (self.detach(),)

    def module_load(self, other: Tensor, assign: bool = False) -> Tensor:
        """Under `set_swap_module_params_on_conversion`, `load_state_dict` gives the weight the class of this result."""
        return QuantizedWeight(super().module_load(other, assign))

    def is_floating_point(self) -> bool:
        """diffusers and transformers take `model.dtype` from the first parameter that says yes."""
        return False

    def requires_grad_(self, requires_grad: bool = True) -> QuantizedWeight:
        return self

    @property
    def requires_grad(self) -> bool:
        return False

    @requires_grad.setter
    def requires_grad(self, wanted: bool) -> None:
        pass

    @property
    def data(self) -> Tensor:
        # torch 2.11 reads this in a dispatch mode on a compiled graph's first call, and refuses a subclass there.
        return self.detach() if in_dispatch_mode() else self.detach().as_subclass(_Unscaled)

    @data.setter
    def data(self, value: Tensor) -> None:
        if value.dtype != self.dtype:
            raise _refusal(f"replace it by a tensor of {value.dtype}")
        Tensor.data.__set__(self, _plain(value))  # type: ignore[attr-defined]


class _Unscaled(Tensor):
    """`weight.data`, through which libraries move weights and merge them. Only moving is right without the scales."""

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, kwargs = getattr(func, "__name__", ""), kwargs or {}
        writes = name in ("copy_", "__setitem__") and isinstance(args[0], cls)
        if writes or name.strip("_").removeprefix("i") in _ARITHMETIC:
            raise _refusal(f"run {name} on it")
        result = Tensor.__torch_function__(func, (), args, kwargs)
        if not isinstance(result, Tensor):
            return result
        result = _plain(result)
        if result.dtype.is_floating_point and result.dtype.itemsize > 1:
            raise _refusal(f"turn it into {result.dtype}")
        return result.as_subclass(cls) if name == "clone" else result  # A safe merge works on a clone.


_ARITHMETIC = frozenset(("add", "sub", "mul", "div", "truediv", "matmul", "mm", "addmm", "cat", "concat", "stack"))


def _plain(x: Tensor) -> Tensor:
    return x.as_subclass(Tensor) if isinstance(x, _Unscaled) else x


def _refusal(action: str) -> RuntimeError:
    return RuntimeError(
        f"this weight is 8-bit and means nothing without its weight_scale, so you cannot {action}: "
        "merge a LoRA or fuse projections before tt.quantize(), or leave them unmerged"
    )
