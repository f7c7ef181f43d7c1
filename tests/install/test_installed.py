"""The package outside its checkout, from a wheel that was built from the sdist, and from a git URL."""

import json
import re
import shutil
from importlib import metadata
from pathlib import Path

from tests.subprocesses import run


def test_it_holds_every_file_of_the_package_and_nothing_else(installed, repository):
    sources = run("git", "ls-files", "torch_tunedops", cwd=repository).stdout.splitlines()
    (distribution,) = metadata.distributions(name="torch_tunedops", path=[str(installed.packages)])
    files = [path for path in distribution.files if path.suffix != ".pyc" and ".dist-info" not in path.parts[0]]
    assert {str(path) for path in files} == {*sources, "../../../bin/tunedops"}


def test_pip_is_asked_for_no_triton_and_is_content_with_any_torch(installed):
    (distribution,) = metadata.distributions(name="torch_tunedops", path=[str(installed.packages)])
    assert [x for x in distribution.requires if re.match(r"torch\b|.*triton", x)] == ["torch"]


def test_no_other_package_is_installed_or_linked_where_pip_writes(installed):
    others = [path.name for path in installed.packages.iterdir() if not path.name.startswith("torch_tunedops")]
    assert others == ["borrowed.pth"]


def test_the_demo_runs_our_kernels(installed):
    env = {"CUDA_VISIBLE_DEVICES": "", "TRITON_INTERPRET": "1", "TUNEDOPS_TUNE": "off"}
    shown = installed.run("tunedops", "demo", "--model", "flux", "--steps", "1", env=env)
    assert "Our kernels ran 3 of 3 attention calls" in shown


def test_torch_compile_finds_the_backend_with_no_import(installed, device):
    script = shutil.copy(Path(__file__).with_name("compile_with_backend.py"), installed.folder)
    found = json.loads(
        installed.run("python", script, device, env={"TUNEDOPS_TUNE": "off", "TUNEDOPS_NATIVE": "never"})
    )
    assert Path(found["file"]).is_relative_to(installed.packages)
    ((op, implementation),) = found["calls"]
    assert op == "linear" and implementation != "native"
    ours, pytorchs = found["errors"]
    assert ours <= 2 * pytorchs
