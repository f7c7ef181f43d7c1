"""Decide from noisy times whether a challenger has beaten the incumbent."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from statistics import fmean, median, median_low

from torch_tunedops.tuning.contract import Config

_SMALLEST_GAIN = math.log(1.01)
_CLEAR_GAIN = math.log(1.25)  # More than a drifting clock explains.
_STEADY_LEAD = 1.05


def typical(rounds: Sequence[float]) -> float:
    """Another process on the GPU can only lengthen a round, so the slower half of them is left out."""
    return median_low(rounds)


def winner(times: Mapping[Config, Sequence[float]], incumbent: Config) -> Config:
    """Pick our best config, given each contender's time in each round.

    A challenger's slowest round must be faster than the incumbent's fastest. A few rounds can fall that way by chance,
    so its mean gain must also exceed the noise. PyTorch's kernel only helps to estimate that noise.
    """
    logs = {config: [math.log(seconds) for seconds in rounds] for config, rounds in times.items()}
    needed = max(_SMALLEST_GAIN, _noise(list(logs.values())))
    best, best_gain = incumbent, 0.0
    for config, rounds in logs.items():
        gains = [theirs - ours for theirs, ours in zip(logs[incumbent], rounds, strict=True)]
        beats = disjoint(times[config], times[incumbent]) and (min(gains) > _CLEAR_GAIN or fmean(gains) > needed)
        if not config.is_native and beats and fmean(gains) > best_gain:
            best, best_gain = config, fmean(gains)
    return best


def disjoint(challenger: Sequence[float], incumbent: Sequence[float]) -> bool:
    """Say whether the challenger's slowest round beats the incumbent's fastest, and the gain is worth a change."""
    return max(challenger) < min(incumbent) and math.log(median(incumbent) / median(challenger)) > _SMALLEST_GAIN


def leads(challenger: Sequence[float], incumbent: Sequence[float]) -> bool:
    """Say whether the challenger is well ahead, rank by rank, in the faster half of each one's rounds."""
    ranks = list(zip(sorted(challenger), sorted(incumbent), strict=True))
    return all(_STEADY_LEAD * ours < theirs for ours, theirs in ranks[: len(ranks) // 2])


def rival(times: Mapping[Config, Sequence[float]], incumbent: Config) -> Config | None:
    """Name our config with the best typical time, if that is enough ahead of the incumbent's to look into."""
    ours = (config for config in times if not config.is_native)
    best = min(ours, key=lambda config: (typical(times[config]), str(config)))
    return best if math.log(typical(times[incumbent]) / typical(times[best])) > 1.5 * _SMALLEST_GAIN else None


def _noise(logs: list[list[float]]) -> float:
    """Return the mean gain that chance gives one of two equal contenders about once in a thousand searches."""
    rounds = len(logs[0])
    freedom = (len(logs) - 1) * (rounds - 1)
    if freedom == 0:
        return math.inf
    # Noise is what neither the contender nor the round accounts for.
    centred = [[value - fmean(row) for value in row] for row in logs]
    drift = [fmean(column) for column in zip(*centred, strict=True)]
    variance = sum((value - shift) ** 2 for row in centred for value, shift in zip(row, drift, strict=True)) / freedom
    student = 3 + 15 / freedom  # Close to the 99.9th percentile of Student's t.
    return student * math.sqrt(2 * variance / rounds)
