import json
import multiprocessing

import pytest

from tests.tuning.fake_op import FakeOp, FakeStopwatch
from torch_tunedops.arch import detection, tables
from torch_tunedops.tuning import exclusion, timing


@pytest.fixture
def cache_dir(tmp_path):
    return tmp_path / "cache"


@pytest.fixture
def op(monkeypatch, tmp_path, cache_dir):
    """A fake op with an empty cache and no table, tuned as on a GPU."""
    monkeypatch.setattr(detection, "_INTERPRETING", False)
    monkeypatch.setattr(timing, "stopwatch", FakeStopwatch)
    monkeypatch.setattr(tables, "DATA", tmp_path)
    monkeypatch.setattr(exclusion, "lock_folder", lambda: tmp_path)
    op = FakeOp()
    op.dispatcher.forget()
    for name, value in {"CACHE_DIR": cache_dir, "TUNE": "quick", "NATIVE": "race"}.items():
        monkeypatch.setenv(f"TUNEDOPS_{name}", str(value))  # Unlike a block, these reach a test's threads.
    return op


@pytest.fixture
def ship_table(tmp_path):
    def ship(*configs):
        rows = [
            {"when": {}, "implementation": config.implementation, "config": config.as_dict(), "origin": "measured"}
            for config in configs
        ]
        (tmp_path / "cpu.json").write_text(json.dumps({"format": 1, "ops": {"fake": rows}}))

    return ship


@pytest.fixture
def fork():
    """Run a function in a forked process, which spares it the import of torch. None outlives the test."""
    processes = []

    def start(function):
        process = multiprocessing.get_context("fork").Process(target=function)
        process.start()
        processes.append(process)
        return process

    yield start
    for process in processes:
        process.kill()
        process.join()
