"""Our short way to the driver must hand it the same bytes as Triton's own, in every Triton release."""

import json
import shutil
import subprocess
from pathlib import Path

import pytest
import triton

from tests.subprocesses import run_compiling

INCLUDE = Path(triton.__file__).parent / "backends" / "nvidia" / "include"


@pytest.fixture(scope="module")
def on_fake_driver(tmp_path_factory):
    if not shutil.which("cc") or not INCLUDE.is_dir():
        pytest.skip("needs a C compiler and Triton's NVIDIA backend")
    folder = tmp_path_factory.mktemp("driver")
    library, source = folder / "libcuda.so.1", Path(__file__).with_name("fake_libcuda.c")
    subprocess.run(
        ["cc", "-shared", "-fPIC", f"-I{INCLUDE}", "-Wl,-soname,libcuda.so.1", source, "-o", library], check=True
    )
    env = {"TRITON_LIBCUDA_PATH": str(folder)}
    return lambda module, **more: json.loads(run_compiling(module, library, env=env | more))


@pytest.fixture(scope="module")
def launches(on_fake_driver):
    return on_fake_driver("tests.tuning.record_launches")


def test_a_graphs_kernels_are_compiled_ahead_in_other_processes(on_fake_driver, tmp_path):
    found = on_fake_driver("tests.tuning.prefetch_kernels", TRITON_CACHE_DIR=str(tmp_path))
    assert found["compiled here"] == [] and found["workers"] >= 1
    assert found["prefetched"] == found["needed"] >= 2
    assert found["compiled here with a broken worker"] == ["tuned_norm"]


@pytest.mark.parametrize("implementation", ["hopper", "portable"])
def test_the_driver_gets_what_triton_would_give_it(launches, implementation):
    ours, theirs = launches[implementation]["ours"], launches[implementation]["triton"]
    assert len(ours) == 3
    assert len(ours[0]["parameters"]) > 20
    assert ours == theirs


@pytest.mark.parametrize("implementation", ["hopper", "portable"])
def test_a_launch_follows_its_tensors_to_new_addresses(launches, implementation):
    first, second, first_again = launches[implementation]["ours"]
    assert first != second
    assert first == first_again


def test_a_kernels_key_in_tritons_cache_does_not_depend_on_what_was_compiled_before():
    forwards, backwards = (json.loads(run_compiling("tests.tuning.cache_keys", direction)) for direction in (1, -1))
    assert {"tuned_attention_hopper", "tuned_attention_hopper_8_bit"} <= forwards.keys()
    assert forwards == backwards
