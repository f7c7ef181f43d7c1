"""`python -m benchmarks.cache`: the time of one lookup on disk, in caches of 100 to 10,000 entries."""

from __future__ import annotations

import argparse
import platform
import random
import statistics
import tempfile
import time
from collections.abc import Sequence
from pathlib import Path

from torch_tunedops.cli.arguments import positive_int
from torch_tunedops.cli.table import table
from torch_tunedops.tuning import cache
from torch_tunedops.tuning.contract import Config

ENTRY = cache.Entry(Config.of("kernel", block_m=128, block_n=64, stages=3, warps=4), "quick", 100.0, 125.0, False)
LOOKUPS = 100


def identity(number: int) -> cache.Identity:
    """One op, so that every entry lands in one folder. The key has as many fields as attention's."""
    key = (*((f"field_{index:02}", index) for index in range(13)), ("number", number))
    return cache.Identity("op", key, "GPU", "sm90", 132, "2.11.0", "3.6.0", "0123456789abcdef")


def lookup_microseconds(root: Path, numbers: Sequence[int], expected: cache.Entry | None) -> float:
    times = []
    for wanted in map(identity, numbers):
        started = time.perf_counter()
        found = cache.read(root, wanted)
        times.append(time.perf_counter() - started)
        if found != expected:
            raise RuntimeError(f"looked for {expected} and found {found}")
    return 1e6 * statistics.median(times)


def measure(folder: Path, sizes: Sequence[int], rounds: int) -> dict[int, tuple[list[float], list[float]]]:
    """Return each round's median for hits and for misses. Sizes take turns, so that a busy spell slows them all."""
    for size in sizes:
        for number in range(size):
            cache.write(folder / str(size), identity(number), ENTRY)
    shuffler = random.Random(0)
    times: dict[int, tuple[list[float], list[float]]] = {size: ([], []) for size in sizes}
    for _ in range(rounds):
        for size in shuffler.sample(sizes, len(sizes)):
            root, (hits, misses) = folder / str(size), times[size]
            hits.append(lookup_microseconds(root, shuffler.choices(range(size), k=LOOKUPS), ENTRY))
            misses.append(lookup_microseconds(root, shuffler.choices(range(size, 2**40), k=LOOKUPS), None))
    return times


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.cache", description=__doc__)
    parser.add_argument("--sizes", type=positive_int, nargs="+", default=[100, 1000, 10_000])
    parser.add_argument("--rounds", type=positive_int, default=30)
    parser.add_argument("--folder", type=Path, help="on the file system to measure (default: the temporary folder)")
    args = parser.parse_args(argv)
    with tempfile.TemporaryDirectory(dir=args.folder) as folder:
        times = measure(Path(folder), args.sizes, args.rounds)
    print(f"Python {platform.python_version()} on {platform.machine()}: median and range of {args.rounds} rounds\n")
    rows = [
        [f"{size:,}", *(f"{statistics.median(x):.0f} ({min(x):.0f} to {max(x):.0f})" for x in both)]
        for size, both in times.items()
    ]
    print(table(["Entries", "Hit, µs", "Miss, µs"], rows))


if __name__ == "__main__":
    main()
