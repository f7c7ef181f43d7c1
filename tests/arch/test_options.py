"""Our option tables against each vendor's own options class. Nothing here runs on a device."""

import ast
import logging
import os
import subprocess
import sys
import zipfile

import pytest
import triton
from triton.backends.compiler import GPUTarget

from torch_tunedops.arch.options import KERNEL_TYPES, OPTIONS, Backend, check_kernel_type, check_list
from torch_tunedops.autotune.space import expand

EVERY_VENDORS = {"num_stages": [2, 3], "maxnreg": [128], "waves_per_eu": [1], "kpack": [2], "unit_flag": [True]}
ASCEND_RELEASE = "triton-ascend==3.2.0"


def space(backend, kernel_type="mix", **lists):
    return [config.all_kwargs() for config in expand("kernel", [], [triton.Config({})], kernel_type, lists, backend)]


@pytest.mark.parametrize(
    ("target", "extra"),
    [
        (GPUTarget("cuda", 90, 32), {"maxnreg"}),
        (GPUTarget("hip", "gfx942", 64), {"waves_per_eu", "matrix_instr_nonkdim", "kpack"}),
        (GPUTarget("hip", "gfx950", 64), {"waves_per_eu", "matrix_instr_nonkdim"}),
        (GPUTarget("hip", "gfx1101", 32), {"waves_per_eu"}),
    ],
    ids=lambda value: str(getattr(value, "arch", "")),
)
def test_each_gpu_gets_its_own_options_and_its_compiler_takes_them(target, extra):
    backend, compiler = Backend.of(target), triton.compiler.make_backend(target)
    assert set(OPTIONS[target.backend]) <= backend.fields
    mixed = space(backend, **EVERY_VENDORS)
    assert set(mixed[0]) == {"num_warps", "num_stages", "num_ctas", *extra}
    for keywords in [*mixed, *(keywords for kind in KERNEL_TYPES for keywords in space(backend, kind))]:
        parsed = compiler.parse_options(keywords)
        assert {name: getattr(parsed, name) for name in keywords} == keywords


def test_another_vendors_option_is_logged(caplog):
    with caplog.at_level(logging.INFO, "torch_tunedops"):
        space(Backend.of(GPUTarget("cuda", 90, 32)), waves_per_eu=[2])
    assert "leaving out waves_per_eu=[2]" in caplog.text


def test_a_backend_with_no_table_gets_only_what_its_class_has():
    assert [c["num_warps"] for c in space(Backend("xpu", "", {"num_warps"}), num_warps=[4, 8], kpack=[1, 2])] == [4, 8]


@pytest.mark.parametrize(
    ("kernel_type", "name", "values", "legal"),
    [
        ("vector", "unit_flag", [True], "enable_ubuf_saving"),
        ("cube", "tile_mix_cube_loop", [2], "unit_flag"),
        ("mix", "tile_mix_cube_loop", [3], "2, 4, 8"),
        ("mix", "unit_flag", [1], "False, True"),
        ("mix", "num_warps", [True], "1, 2, 4"),
        ("mix", "num_warps", [], "1, 2, 4"),
        ("mix", "limit_auto_multi_buffer_of_local_buffer", ["none"], "'no-limit', 'no-l0c'"),
    ],
)
def test_what_no_vendor_takes_is_refused_with_what_is_legal(kernel_type, name, values, legal):
    with pytest.raises(ValueError, match=legal):
        check_list(kernel_type, name, values)


def test_other_spellings():
    assert check_kernel_type("mixcv") == "mix"
    assert check_list("cube", "limit_auto_multi_buffer_of_local_buffer", "no-l0c") == ("no-l0c",)


@pytest.fixture(scope="module")
def npu_options(tmp_path_factory):
    """Each field of `NPUOptions` and its type. The wheel installs as `triton`, so it is read and never installed."""
    wheel = os.environ.get("TRITON_ASCEND_WHEEL")
    if not wheel:
        folder = tmp_path_factory.mktemp("ascend")
        command = [sys.executable, "-m", "pip", "download", "--no-deps", "--only-binary=:all:", "--retries=0"]
        command += ["--timeout=10", "--python-version=3.11", "--dest", str(folder), ASCEND_RELEASE]
        done = subprocess.run(command, capture_output=True, text=True)
        if done.returncode:
            pytest.skip(f"pip cannot fetch {ASCEND_RELEASE} and TRITON_ASCEND_WHEEL is unset: {done.stderr[-200:]}")
        (wheel,) = folder.glob("*.whl")
    with zipfile.ZipFile(wheel) as archive:
        module = ast.parse(archive.read("triton/backends/ascend/compiler.py"))
    (options,) = (node for node in module.body if isinstance(node, ast.ClassDef) and node.name == "NPUOptions")
    return {node.target.id: ast.unparse(node.annotation) for node in options.body if isinstance(node, ast.AnnAssign)}


def test_ascends_table_matches_its_own_class(npu_options):
    assert OPTIONS["npu"].keys() - npu_options.keys() <= {"enable_ubuf_saving"}  # Not in every release.
    for name in OPTIONS["npu"].keys() & npu_options.keys():
        assert {type(value).__name__ for value in OPTIONS["npu"][name].legal} == {npu_options[name]}


@pytest.mark.parametrize(("kernel_type", "size"), [("vector", 1), ("cube", 1), ("mix", 8)])
def test_ascend_gets_only_what_its_release_has(npu_options, kernel_type, size):
    configs = space(Backend("npu", "Ascend910B3", npu_options), kernel_type)
    assert len(configs) == size
    assert all(keywords.keys() <= npu_options.keys() and keywords["num_stages"] == 2 for keywords in configs)


def test_ascend_drops_other_vendors_values_and_warns_of_what_its_release_lacks(npu_options, caplog):
    backend = Backend("npu", "Ascend910B3", npu_options.keys() - {"enable_ubuf_saving"})
    with caplog.at_level(logging.WARNING, "torch_tunedops"):
        configs = space(backend, **EVERY_VENDORS, enable_ubuf_saving=[True, False])
    assert len(configs) == 8
    assert all(keywords["unit_flag"] and keywords.keys() <= npu_options.keys() for keywords in configs)
    assert [record.getMessage().count("enable_ubuf_saving") for record in caplog.records] == [1]
