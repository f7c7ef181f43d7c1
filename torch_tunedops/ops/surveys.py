"""For each built-in op, the entries of its table and the calls that they are measured on."""

from __future__ import annotations

from collections.abc import Callable

import torch

from torch_tunedops.arch import Arch
from torch_tunedops.ops.attention import op as attention
from torch_tunedops.ops.attention import survey as attention_survey
from torch_tunedops.ops.matmul import survey as matmul_survey
from torch_tunedops.ops.vector import survey as vector_survey
from torch_tunedops.tuning.tabulate import Region

SURVEYS: dict[str, Callable[[Arch, torch.device], list[Region]]] = {
    attention.NAME: attention_survey.regions,
    f"{attention.NAME}_backward": attention_survey.backward_regions,
    **matmul_survey.SURVEYS,
    **vector_survey.SURVEYS,
}
