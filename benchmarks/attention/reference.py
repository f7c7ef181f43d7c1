"""What is recorded of an output's distance from float64."""

from __future__ import annotations

import torch

from benchmarks.results import Json
from torch_tunedops.cli.accuracy import SampledReference


class Reference(SampledReference):
    def figures(self, output: torch.Tensor) -> Json:
        """The cosine similarity is that of the worst sampled head."""
        sampled = torch.stack([output[b, h, self._rows] for b, h in self._heads]).double()
        cosines = torch.cosine_similarity(sampled.flatten(1), self._expected.flatten(1), eps=0)
        return self.error(output)._asdict() | {"cosine": cosines.min().item()}
