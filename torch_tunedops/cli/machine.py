"""This machine's devices, and whether a cache entry can serve them."""

from __future__ import annotations

from typing import NamedTuple

import torch
import triton

from torch_tunedops.arch import detect, interpreting
from torch_tunedops.autotune.task import CHECKS
from torch_tunedops.library import registry
from torch_tunedops.library.fingerprint import fingerprint
from torch_tunedops.tuning import conditions
from torch_tunedops.tuning.cache import Identity
from torch_tunedops.tuning.contract import Value


def devices() -> list[torch.device]:
    """List the visible accelerators, or else the CPU."""
    accelerator = None if interpreting() else torch.accelerator.current_accelerator(check_available=True)
    if accelerator is None:
        return [torch.device("cpu")]
    return [torch.device(accelerator.type, index) for index in range(torch.accelerator.device_count())]


class _Conditions(NamedTuple):
    switches: dict[str, Value]
    libraries: dict[str, Value]


class Machine:
    def __init__(self) -> None:
        archs = {detect(device): device for device in devices()}
        self._gpus = {(arch.gpu, arch.name, arch.processors): device for arch, device in archs.items()}

    def differences(self, identity: Identity) -> list[str]:
        """Name what keeps an entry from serving here: any of "gpu", "torch", "triton", "code" and "libraries".

        Switches do not, since a program may set them.
        """
        other = self._other_conditions(identity)
        ours = any(op.name == identity.op for op in registry.OPS)
        current = ours and self.fingerprint(identity) in (None, identity.fingerprint)
        same = {
            "gpu": self._device(identity) is not None,
            "torch": identity.torch == str(torch.__version__),
            "triton": identity.triton == str(triton.__version__),
            "code": (current or identity.fingerprint.startswith(CHECKS)) and other is not None,
            "libraries": not (other and other.libraries),
        }
        return [name for name, equal in same.items() if not equal]

    def fingerprint(self, identity: Identity) -> str | None:
        """Identify the installed code of the entry's op. None for another GPU, or a kernel of the user's own."""
        ours = (op for op in registry.OPS if op.name == identity.op and self._device(identity) is not None)
        return next((fingerprint(*op.implementations) for op in ours), None)

    def status(self, identity: Identity) -> str:
        other = self._other_conditions(identity) or _Conditions({}, {})
        wording = {
            "gpu": f"other GPU ({identity.gpu}, {identity.processors} processors)",
            "torch": f"other torch ({identity.torch})",
            "triton": f"other Triton ({identity.triton})",
            "code": "outdated (other kernel code)",
            "libraries": ", ".join(f"other {name} ({value})" for name, value in other.libraries.items()),
        }
        if differences := self.differences(identity):
            return ", ".join(wording[name] for name in differences)
        if other.switches:
            return f"usable with {' '.join(f'{name}={value}' for name, value in other.switches.items())}"
        return "usable" if self.fingerprint(identity) else "usable if its source is unchanged"

    def _other_conditions(self, identity: Identity) -> _Conditions | None:
        """Return the entry's conditions that do not hold in this process. None if it lacks some, or has others."""
        device = self._device(identity)
        if device is None or self.fingerprint(identity) is None:
            return _Conditions({}, {})
        declared = registry.dispatcher_for(identity.op).conditions
        here = dict(conditions.read(declared, dict(identity.key), device))
        if here.keys() != dict(identity.conditions).keys():
            return None
        other = tuple((name, value) for name, value in identity.conditions if value != here[name])
        switches = dict(conditions.switches(declared, other))
        return _Conditions(switches, {name: value for name, value in other if name not in switches})

    def _device(self, identity: Identity) -> torch.device | None:
        return self._gpus.get((identity.gpu, identity.arch, identity.processors))
