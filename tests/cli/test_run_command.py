"""`tunedops run` is Python, but for the patches."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

import torch_tunedops as tt
from tests.subprocesses import ROOT
from torch_tunedops.cli import main, run
from torch_tunedops.cli.startup import sitecustomize

SHOW = "import sys\nprint(sys.argv, __name__, sys.path, 'torch' in sys.modules, getattr(sys, 'customised', None))\n"


@pytest.fixture
def tunedops_run(tmp_path, monkeypatch):
    """Return how the process that the command would become ends."""

    def become(command, environment):
        return subprocess.run(command, env=environment, capture_output=True, text=True, timeout=300)

    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PYTHONPATH", os.pathsep.join([str(tmp_path / "site"), str(ROOT)]))
    monkeypatch.setattr(run, "_become", become)
    return lambda *words: main(["run", *words])


@pytest.mark.parametrize(
    ("words", "ending"),
    [
        (["program.py", "--", "-h", "--version", "--no-sage", ""], "sys.exit(3)"),
        (["-u", "-m", "program", "--v"], "raise KeyError(1)"),
        (["missing.py"], ""),
    ],
)
def test_it_runs_as_python_does(words, ending, tunedops_run):
    Path("site").mkdir()
    Path("site/sitecustomize.py").write_text("import sys\nsys.customised = True")
    Path("program.py").write_text(SHOW + ending)
    ours, plain = tunedops_run(*words), subprocess.run([sys.executable, *words], capture_output=True, text=True)
    assert (ours.returncode, ours.stdout, ours.stderr) == (plain.returncode, plain.stdout, plain.stderr)
    assert ours.returncode != 0


def test_a_child_of_a_command_has_the_patches(tunedops_run, monkeypatch):
    Path("child.py").write_text(
        "import torch\n"
        "print(torch.nn.functional.scaled_dot_product_attention.__module__)\n"
        "import flash_attn, importlib.util\n"
        "print(flash_attn.flash_attn_func.__module__)\n"
        "print(getattr(importlib.util.find_spec('sageattention'), 'origin', None))\n"
    )
    monkeypatch.setenv("PATH", str(Path(sys.executable).parent))
    start = "import subprocess, sys; sys.exit(subprocess.call([sys.executable, 'child.py']))"
    done = tunedops_run("--no-sage", Path(sys.executable).name, "-c", start)
    assert done.returncode == 0, done.stderr
    assert ["torch_tunedops" in line for line in done.stdout.splitlines()] == [True, True, False]


@pytest.mark.parametrize(
    "program",
    ["import flash_attn", "import importlib.metadata as m; assert m.version('flash-attn')", "import torch_tunedops"],
)
def test_whatever_comes_first_turns_them_on(program, tunedops_run):
    """A small package takes the place of ours, whose import takes seconds."""
    Path("site").mkdir()
    Path("site/torch.py").write_text("")
    Path("site/torch_tunedops.py").write_text(
        "import sys, torch, types\n"
        "class Finder:\n"
        "    def find_spec(self, name, *_):\n"
        "        from importlib.machinery import ModuleSpec\n"
        "        return ModuleSpec(name, None, is_package=True) if name == 'flash_attn' else None\n"
        "    def find_distributions(self, _): return [types.SimpleNamespace(version='ours', metadata=True)]\n"
        "def patch_sdpa(): print('sdpa')\n"
        "def patch_flash_attn(): print('flash_attn'); sys.meta_path.insert(0, Finder())\n"
        "def patch_sageattention(): print('sageattention')\n"
    )
    done = tunedops_run("-c", program)
    assert (done.stdout.split(), done.stderr) == (["sdpa", "flash_attn", "sageattention"], "")


@pytest.fixture
def start(monkeypatch):
    """Do in this process what the command's Python does, and return the patches that it asks for."""
    asked = []

    def become(command, environment):
        assert command[1:] == ["program.py", "--no-flash"]
        sitecustomize._Trigger(environment["TUNEDOPS_RUN_PATCHES"].split())._patch()
        return asked

    monkeypatch.setattr(tt, "patch_sdpa", lambda: asked.append("sdpa"))
    monkeypatch.setattr(tt, "patch_flash_attn", lambda: asked.append("flash"))
    monkeypatch.setattr(tt, "patch_sageattention", lambda: asked.append("sage"))
    monkeypatch.setattr(sys, "excepthook", lambda *_: print("usual", file=sys.stderr))
    monkeypatch.setattr(run, "_become", become)
    return lambda flags: main(["run", *flags.split(), "program.py", "--no-flash"])


@pytest.mark.parametrize(
    ("flags", "patches"),
    [("", "sdpa flash sage"), ("--no-flash", "sdpa sage"), ("--no-sage --no-flash", "sdpa")],
)
def test_the_flags_choose_the_patches(flags, patches, start):
    assert start(flags) == patches.split()


@pytest.mark.parametrize(
    ("flags", "error", "advice"),
    [
        ("", ModuleNotFoundError("No module named 'flash_attn.modules'"), ["--no-flash"]),
        ("", NotImplementedError("torch_tunedops does not support block_table in this function"), ["--no-flash"]),
        ("", KeyError(1), []),
        ("--no-flash", ModuleNotFoundError("No module named 'flash_attn'"), []),
    ],
)
def test_an_error_about_flash_attn_names_the_way_out(flags, error, advice, start, capsys):
    start(flags)
    sys.excepthook(type(error), error, None)
    first, *words = capsys.readouterr().err.split()
    assert first == "usual" and [word for word in words if word.startswith("--")] == advice


@pytest.mark.parametrize("words", [[], ["--no-sage"]])
def test_it_needs_a_program(words, capsys):
    with pytest.raises(SystemExit, match="2"):
        main(["run", *words])
    assert "name a script" in capsys.readouterr().err
