"""The path that the interpreter skips: Triton's compiler and launcher."""

import json
import shutil
import subprocess

import pytest

from tests.subprocesses import ROOT, run_compiling
from tests.tuning.test_launch import INCLUDE


def test_configs_compile_side_by_side_and_once_and_the_winner_is_launched(tmp_path):
    if not shutil.which("cc") or not INCLUDE.is_dir():
        pytest.skip("needs a C compiler and Triton's NVIDIA backend")
    library, source = tmp_path / "libcuda.so.1", ROOT / "tests" / "tuning" / "fake_libcuda.c"
    subprocess.run(
        ["cc", "-shared", "-fPIC", f"-I{INCLUDE}", "-Wl,-soname,libcuda.so.1", source, "-o", library], check=True
    )
    env = {"TRITON_LIBCUDA_PATH": str(tmp_path), "TUNEDOPS_CACHE_DIR": str(tmp_path)}
    found = json.loads(run_compiling("tests.autotune.search_on_fake_driver", library, env=env))
    assert found["source"] == "search" and found["gain"] > 0
    assert found["copies"] == 0
    assert len(found["compilers"]) == len(set(found["compilers"])) == 4
    assert found["launched"] == [[2, 32], [2, 64], [4, 32], [4, 64]]
    assert found["last"] == [128 // found["config"]["BLOCK"], 32 * found["config"]["num_warps"]]
