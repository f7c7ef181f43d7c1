"""Install the working tree as a user would, with no network: a new environment borrows this one's other packages."""

import os
import shutil
import site
import sys
import sysconfig
import venv
from pathlib import Path

import pytest

from tests.subprocesses import ROOT, need, run

BUILD_OFFLINE = ["--no-index", "--no-deps", "--no-build-isolation", "--check-build-dependencies", "--no-cache-dir"]


@pytest.fixture(scope="session")
def repository(tmp_path_factory):
    """A git repository of the sources as they are now, committed or not."""
    need("git")
    folder = tmp_path_factory.mktemp("repository")
    git = [
        "git",
        f"--git-dir={folder / '.git'}",
        f"--work-tree={ROOT}",
        "-c",
        "user.name=test",
        "-c",
        "user.email=test",
    ]
    unconfigured = dict.fromkeys(name for name in os.environ if name.startswith("GIT_"))
    unconfigured |= {"GIT_CONFIG_GLOBAL": os.devnull, "GIT_CONFIG_NOSYSTEM": "1"}
    run("git", "init", folder, env=unconfigured)
    run(
        *git,
        "add",
        "pyproject.toml",
        "README.md",
        "torch_tunedops",
        "csrc_stub",
        "benchmarks",
        "tests",
        env=unconfigured,
    )
    run(*git, "commit", "--message=Sources", env=unconfigured)
    return folder


class Environment:
    """A virtual environment that can import every package that is installed here, except ours."""

    def __init__(self, folder):
        self.folder = folder
        venv.create(folder / "venv", symlinks=True)
        self.packages = Path(sysconfig.get_path("purelib", "venv", {"base": folder / "venv"}))
        # The links lie outside the environment. Inside it, pip could write through them into the real packages.
        borrowed = folder / "borrowed"
        borrowed.mkdir()
        for path in (path for place in site.getsitepackages() for path in Path(place).glob("*")):
            if "tunedops" not in path.name and not os.path.lexists(borrowed / path.name):
                (borrowed / path.name).symlink_to(path)
        (self.packages / "borrowed.pth").write_text(f"import site; site.addsitedir({str(borrowed)!r})\n")

    def run(self, program, *arguments, env=None):
        """Run one of the environment's programs, out of the checkout's reach, and return what it prints."""
        command = [self.folder / "venv" / "bin" / program, *arguments]
        return run(*command, env={"PYTHONPATH": None, **(env or {})}, cwd=self.folder).stdout

    def pip(self, command, *arguments):
        """Run pip where it can find git, but no compiler."""
        tools = self.folder / "tools"
        if not tools.exists():
            tools.mkdir()
            (tools / "git").symlink_to(shutil.which("git"))
        self.run(
            "python", "-m", "pip", command, *BUILD_OFFLINE, *arguments, env={"PATH": tools, "CC": None, "CXX": None}
        )


@pytest.fixture(scope="module", params=["wheel", "git"])
def installed(request, repository, tmp_path_factory):
    environment, url = Environment(tmp_path_factory.mktemp(request.param)), f"git+{repository.as_uri()}"
    if request.param == "wheel":
        build = f"from setuptools.build_meta import build_sdist; build_sdist({str(environment.folder)!r})"
        run("git", "clone", repository, clone := tmp_path_factory.mktemp("clone"))
        run(sys.executable, "-c", build, cwd=clone)
        (sdist,) = environment.folder.glob("torch_tunedops-*.tar.gz")
        environment.pip("wheel", sdist)  # As for a release, so that the wheel lacks whatever the sdist does.
        (wheel,) = environment.folder.glob("torch_tunedops-*-py3-none-any.whl")
        url = wheel.as_uri()
    environment.pip("install", url)
    return environment
