import asyncio
import contextlib
import dataclasses
import math
import os
import threading
from concurrent import futures
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import platformdirs
import pytest
import torch

from torch_tunedops import _settings, trace
from torch_tunedops._settings import current, settings


@pytest.fixture(autouse=True)
def nothing_set(monkeypatch):
    monkeypatch.setattr(_settings, "_explicit", {})
    monkeypatch.setattr(_settings, "_version", object())
    for name in [name for name in os.environ if name.startswith("TUNEDOPS_")]:
        monkeypatch.delenv(name)


def elsewhere(function):
    with ThreadPoolExecutor(1) as pool:
        return pool.submit(function).result()


def test_defaults():
    folder = platformdirs.user_cache_path("torch_tunedops", appauthor=False)
    assert dataclasses.astuple(current()) == (folder, "quick", "race", "exact", 0, None)


def test_current_is_one_frozen_object_until_something_changes():
    before = current()
    assert current() is before
    with pytest.raises(dataclasses.FrozenInstanceError):
        before.tune = "off"
    with settings(tune="off"):
        assert current() != before
    assert {before: "found"}[current()] == "found"


def test_a_plain_call_takes_effect_in_every_thread():
    thread = threading.Thread(target=lambda: settings(tune="off"))
    thread.start()
    thread.join()
    assert current().tune == "off"


def test_a_plain_call_whose_result_is_kept_does_too(monkeypatch):
    """As in a notebook, which keeps the value of a cell's last line."""
    monkeypatch.setattr(_settings, "_PATIENCE", 0.01)
    kept = settings(tune="off", native="never")
    assert elsewhere(current).tune == current().tune == "off"
    settings(tune="max")
    assert (current().tune, current().native) == ("max", "never")
    del kept
    assert (current().tune, current().native) == ("max", "never")


def test_a_block_holds_for_its_own_thread_and_beats_later_defaults():
    with settings(attention_precision="fp8"):
        assert elsewhere(current).attention_precision == "exact"
        settings(attention_precision="int8")
        assert (current().attention_precision, elsewhere(current).attention_precision) == ("fp8", "int8")
    assert current().attention_precision == "int8"


def test_no_thread_sees_a_block_between_the_call_and_its_entry():
    with ThreadPoolExecutor(1) as pool:
        block = settings(attention_precision="fp8")
        seen = pool.submit(current)
        with contextlib.suppress(futures.TimeoutError):
            seen.result(0.05)
        with block:
            assert seen.result().attention_precision == "exact"


def test_blocks_that_were_made_ahead_leave_nothing_behind():
    first, second = settings(tune="off"), settings(tune="max")
    assert current().tune == "max"
    with first:
        assert current().tune == "off"
    with second:
        pass
    del first, second
    assert current().tune == "quick"


def test_it_is_no_decorator_and_leaves_nothing_on():
    with pytest.raises(TypeError, match="not a decorator"):
        settings(tune="off")(print)
    assert current().tune == "quick"


@pytest.mark.filterwarnings("error::UserWarning", "error::pytest.PytestUnraisableExceptionWarning")
def test_a_block_in_a_compiled_function_covers_its_own_calls(device):
    @torch.compile(backend="eager")
    def three_norms(x):
        x = torch.ops.tuned.rms_norm(x)
        with settings(native="always"):
            x = torch.ops.tuned.rms_norm(x)
        return torch.ops.tuned.rms_norm(x)

    settings(tune="off", native="never")
    with trace() as calls:
        for _ in range(2):
            three_norms(torch.ones(2, 8, device=device))
    assert [call.implementation for call in calls] == ["norm", "native", "norm"] * 2


def test_tasks_keep_their_own_blocks_in_whatever_order_they_end():
    async def request(precision, turns):
        with settings(attention_precision=precision) if precision else contextlib.nullcontext():
            seen = set()
            for _ in range(turns):
                await asyncio.sleep(0)
                seen.add(current().attention_precision)
            seen.add((await asyncio.to_thread(current)).attention_precision)
        return seen, current().attention_precision

    async def serve():
        return await asyncio.gather(request("fp8", 2), request("int8", 4), request(None, 6))

    assert asyncio.run(serve()) == [({"fp8"}, "exact"), ({"int8"}, "exact"), ({"exact"}, "exact")]
    assert current().attention_precision == "exact"


def test_a_task_that_outlives_the_block_it_began_in_does_not_keep_it():
    async def worker():
        before = current().tune
        await asyncio.sleep(0)
        return before, current().tune

    async def serve():
        with settings(tune="off"):
            task = asyncio.create_task(worker())
            await asyncio.sleep(0)
        return await task

    assert asyncio.run(serve()) == ("off", "quick")


def test_a_generator_may_end_its_block_on_another_thread():
    def stream():
        with settings(tune="off"):
            yield current().tune

    frames = stream()
    assert next(frames) == "off"
    elsewhere(frames.close)
    assert current().tune == "quick"


def test_blocks_nest_and_restore_after_an_exception():
    with settings(tune="max", native="never"):
        with pytest.raises(KeyError), settings(tune="off"):
            assert (current().tune, current().native) == ("off", "never")
            raise KeyError
        assert current().tune == "max"
    assert (current().tune, current().native) == ("quick", "race")


def test_a_block_restores_only_what_it_set():
    with settings(tune="off"):
        settings(native="never")
    assert (current().tune, current().native) == ("quick", "never")


def test_variables_are_read_anew_and_lose_to_explicit_values(monkeypatch):
    assert current().tune == "quick"
    monkeypatch.setenv("TUNEDOPS_TUNE", "max")
    assert current().tune == "max"
    with settings(tune="off"):
        assert current().tune == "off"
    assert current().tune == "max"
    monkeypatch.setenv("TUNEDOPS_TUNE", "")
    assert current().tune == "quick"


@pytest.mark.parametrize(
    ("name", "text", "value"),
    [
        ("native", "Never", "never"),
        ("attention_precision", " FP8 ", "fp8"),
        ("attention_tolerance", "5E-2", 0.05),
        ("cache_dir", "/A/b", Path("/A/b")),
    ],
)
def test_any_letter_case(monkeypatch, name, text, value):
    with settings(**{name.upper(): text}):
        assert getattr(current(), name) == value
    assert getattr(current(), name) != value
    monkeypatch.setenv(f"TUNEDOPS_{name.upper()}", text)
    assert getattr(current(), name) == value


def test_a_replaced_environ_is_honoured(monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(os, "environ", {"TUNEDOPS_NATIVE": "always"})
        assert current().native == "always" and current() is current()
    assert current().native == "race"


@pytest.mark.parametrize(
    ("values", "message"),
    [
        ({"tuning": "off"}, "'tuning'.*cache_dir, tune, native, attention_precision"),
        ({"tune": "fast"}, "tune must be one of 'quick', 'max', 'off'; got 'fast'"),
        ({"tune": False}, "tune must be one of"),
        *(
            ({"attention_tolerance": x}, "finite number of 0 or more")
            for x in (-0.1, math.inf, math.nan, True, None, "a")
        ),
        ({"cache_dir": 3}, "cache_dir must be"),
        ({"cache_dir": ""}, "cache_dir must be"),
        ({"cache_dir": None}, "cache_dir must be"),
        ({"misses_file": True}, "misses_file must be a file's path"),
    ],
)
def test_a_mistake_is_named_and_changes_nothing(values, message):
    before = current()
    with pytest.raises(ValueError, match=message):
        settings(native="never", **values)
    assert current() == before


def test_a_bad_variable_is_named_every_time_unless_overridden(monkeypatch):
    monkeypatch.setenv("TUNEDOPS_NATIVE", "yes")
    for _ in range(2):
        with pytest.raises(ValueError, match="TUNEDOPS_NATIVE must be one of 'race', 'never', 'always'"):
            current()
    settings(native="never")
    assert current().native == "never"


@pytest.mark.parametrize("kind", [str, Path])
def test_cache_dir_expands_home_and_is_not_created(monkeypatch, tmp_path, kind):
    monkeypatch.setenv("HOME", str(tmp_path))
    settings(cache_dir=kind("~/winners"))
    assert current().cache_dir == tmp_path / "winners"
    assert not list(tmp_path.iterdir())


def test_a_relative_cache_dir_stays_put(monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    settings(cache_dir="winners")
    monkeypatch.chdir(tmp_path.parent)
    assert current().cache_dir == tmp_path / "winners"


def test_a_misses_file_is_set_by_variable_and_switched_off_by_none(monkeypatch):
    assert current().misses_file is None
    monkeypatch.setenv("TUNEDOPS_MISSES_FILE", "/A/misses.json")
    assert current().misses_file == Path("/A/misses.json")
    with settings(misses_file=None):
        assert current().misses_file is None


def test_no_home_means_no_cache_dir(monkeypatch):
    def unknown_user(uid):
        raise KeyError(uid)

    monkeypatch.delenv("HOME", raising=False)
    monkeypatch.delenv("XDG_CACHE_HOME", raising=False)
    monkeypatch.setattr("pwd.getpwuid", unknown_user)
    assert current().cache_dir is None
