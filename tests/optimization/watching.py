"""Shows which attention calls reach our op, and in which precision, without interpreting its kernels."""

import contextlib
from unittest import mock

import torch_tunedops as tt
from torch_tunedops import _settings
from torch_tunedops.tuning.dispatch import Dispatcher


@contextlib.contextmanager
def attention_calls(setting="attention_precision"):
    """Yield the list of their settings. PyTorch's kernel serves each, but only once the op has received it."""
    precisions, call = [], Dispatcher.__call__

    def watched(self, *args):
        if self.op == "flash_attn":
            precisions.append(getattr(_settings.current(), setting))
        with tt.settings(native="always"):
            return call(self, *args)

    with mock.patch.object(Dispatcher, "__call__", watched):
        yield precisions
