"""Compile kernels in other processes, which leave them in Triton's cache on disk.

Nearly half of a compile holds the GIL, so threads would slow each other, and Inductor beside them. Whatever goes wrong
with a worker, the kernel is compiled in this process instead.
"""

from __future__ import annotations

import contextlib
import importlib
import logging
import os
import pickle
import subprocess
import sys
import threading
import time
from typing import Any, NamedTuple

import triton
from triton.backends.compiler import GPUTarget

from torch_tunedops._compat.triton import from_disk, hash_callees_first, source_class

_LINGER = 30.0
"""Seconds for which an idle worker stays, since a model's next graph may follow."""

_START = f"import pickle, sys; sys.path[:] = pickle.load(sys.stdin.buffer); import {__name__} as w; w.serve()"

_log = logging.getLogger("torch_tunedops")
_idle: list[subprocess.Popen[bytes]] = []
_open_until = 0.0
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_idle.clear)


class Job(NamedTuple):
    kernel: Any
    signature: dict[str, Any]
    constants: dict[str, Any]
    attributes: dict[Any, Any]
    target: GPUTarget
    options: dict[str, Any]

    def source(self) -> Any:
        return source_class(self.kernel)(self.kernel, self.signature, self.constants, self.attributes)

    def run(self) -> Any:
        return triton.compile(self.source(), target=self.target, options=self.options)


def allow() -> None:
    """Use workers for a while. One takes seconds to start, which pays only if there are many kernels to compile."""
    global _open_until
    _open_until = time.monotonic() + _LINGER


def compile(job: Job) -> Any:
    """Return the `CompiledKernel`. Each thread that waits here has a worker to itself."""
    if time.monotonic() < _open_until:
        if (compiled := from_disk(job.source(), job.target, job.options)) is not None:
            return compiled
        try:
            _delegate(job)
        except Exception as error:
            _log.debug("a worker did not compile %s: %r", job.kernel, error)
    return job.run()


def _delegate(job: Job) -> None:
    name = job.kernel.fn.__module__, job.kernel.fn.__name__
    request = pickle.dumps((triton.knobs.cache.dir, job._replace(kernel=name)))
    worker = _hire()
    assert worker.stdin and worker.stdout
    try:
        worker.stdin.write(request)
        worker.stdin.flush()
        if not worker.stdout.read(1):
            raise ChildProcessError("the worker has ended")
    except BaseException:
        _dismiss(worker)
        raise
    _idle.append(worker)
    allow()


def _hire() -> subprocess.Popen[bytes]:
    with contextlib.suppress(IndexError):
        while (worker := _idle.pop()).poll() is not None:
            _dismiss(worker)
        return worker
    pipes: dict[str, Any] = dict(stdin=subprocess.PIPE, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL)
    worker = subprocess.Popen([sys.executable, "-c", _START], env=os.environ | {"OMP_NUM_THREADS": "1"}, **pipes)
    assert worker.stdin
    pickle.dump(sys.path, worker.stdin)
    return worker


def _dismiss(worker: subprocess.Popen[bytes]) -> None:
    with contextlib.suppress(OSError), worker:
        worker.kill()


def serve() -> None:
    """Answer each job with a byte, until the parent ends or has none for a while."""
    answers = os.dup(1)
    os.dup2(2, 1)
    while True:
        leaving = threading.Timer(_LINGER, os._exit, [0])
        leaving.daemon = True
        leaving.start()
        triton.knobs.cache.dir, job = pickle.load(sys.stdin.buffer)
        leaving.cancel()
        with contextlib.suppress(Exception):  # The parent meets the same error, and reports it.
            kernel = getattr(importlib.import_module(job.kernel[0]), job.kernel[1])
            hash_callees_first(kernel)
            job._replace(kernel=kernel).run()
        os.write(answers, b".")
