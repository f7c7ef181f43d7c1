from tests.emulator.fixture import emulating
from tests.ops.matmul.conftest import hopper, short_parts  # noqa: F401

emulated = emulating("scaled_linear")
