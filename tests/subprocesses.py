"""Run a test's code, or a tool, in a process of its own."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]


def need(*tools):
    """Skip a test whose programs are not installed. `.ci/run` installs them, so there it fails."""
    if missing := [tool for tool in tools if not shutil.which(tool)]:
        (pytest.fail if os.environ.get("REQUIRE_TOOLS") else pytest.skip)(f"needs {' and '.join(missing)}")


def run(*command, env=None, cwd=ROOT):
    """Run a command that must succeed. `env` changes this process's variables, and None removes one."""
    environment = {name: str(value) for name, value in (os.environ | (env or {})).items() if value is not None}
    done = subprocess.run(
        list(map(str, command)), cwd=cwd, env=environment, capture_output=True, text=True, timeout=900
    )
    assert done.returncode == 0, done.stderr[-6000:]
    return done


def run_module(module, *arguments, env=None):
    """Run `python -m module`, and return what it prints."""
    return run(sys.executable, "-m", module, *arguments, env=env).stdout


def run_compiling(module, *arguments, env=None):
    """Run a module with no GPU, where Triton compiles. A process that has loaded the interpreter cannot."""
    return run_module(module, *arguments, env={"TRITON_INTERPRET": "0", "CUDA_VISIBLE_DEVICES": "", **(env or {})})
