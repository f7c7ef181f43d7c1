"""For the `conftest.py` of an op that has a Hopper kernel."""

import pytest

from torch_tunedops.library.registry import dispatcher_for


def emulating(*ops):
    """Return a fixture under which a test that is marked `hopper` runs in the emulator, if there is no GPU."""

    def forget():
        for op in ops:
            dispatcher_for(op).forget()

    @pytest.fixture(autouse=True)
    def emulated(request, device):
        if device != "cpu" or not request.node.get_closest_marker("hopper"):
            yield
            return
        from tests.emulator.launch import hopper_on_the_cpu

        forget()
        with hopper_on_the_cpu():
            yield
        forget()

    return emulated
