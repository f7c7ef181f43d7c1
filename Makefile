# Each target sets up what it needs, in .venv.
#
#   make demo ARGS="--model flux"      pass flags to the command
#   make test TORCH="torch==2.11.*"    choose the torch release
#   make bench PYTHON=python3          use an interpreter as it is and install nothing (offline machines)
#   make stub TORCH_ROOT=~/libtorch    build the C++ stub against a libtorch folder, with no Python

VENV = .venv
TORCH = torch
ARGS =
PYTHON =
STUB_DIR = build/stub
BUILD_TYPE = Release
TORCH_ROOT =

ifeq ($(PYTHON),)
RUN = $(VENV)/bin/python
# Named after the request, so that asking for another torch installs again.
INSTALLED = $(VENV)/.installed-$(firstword $(shell echo '$(TORCH)' | cksum))
else
RUN = PYTHONPATH="$(CURDIR)$${PYTHONPATH:+:$$PYTHONPATH}" $(PYTHON)
INSTALLED =
endif

.PHONY: demo test bench bench-fused bench-pipeline bench-step bench-eight-bit bench-trained bench-tolerance memcheck stub lint setup

demo: setup
	$(RUN) -m torch_tunedops demo $(ARGS)

test: setup
	$(RUN) -m pytest $(ARGS)

bench: setup
	$(RUN) -m benchmarks.attention $(ARGS)

bench-fused: setup
	$(RUN) -m benchmarks.fused $(ARGS)

bench-pipeline: setup
	$(RUN) -m benchmarks.pipeline $(ARGS)

bench-step: setup
	$(RUN) -m benchmarks.step $(ARGS)

bench-eight-bit: setup
	$(RUN) -m benchmarks.eight_bit $(ARGS)

bench-trained: setup
	$(RUN) -m benchmarks.trained $(ARGS)

bench-tolerance: setup
	$(RUN) -m benchmarks.tolerance $(ARGS)

# Without its cache, the allocator gives each tensor a block of its own, whose end the sanitizer can see.
memcheck: setup
	PYTORCH_NO_CUDA_MEMORY_CACHING=1 compute-sanitizer --tool memcheck --error-exitcode 1 \
		env $(RUN) -m pytest tests/ops/attention/test_ragged.py tests/ops/attention/quantised/test_ragged.py \
		tests/ops/test_ragged.py $(ARGS)

# Asks where torch is without importing it.
FIND_TORCH = import importlib.util as u; print(u.find_spec("torch").submodule_search_locations[0])
stub: $(if $(TORCH_ROOT),,setup)
	cmake -S csrc_stub -B "$(STUB_DIR)" -DCMAKE_BUILD_TYPE=$(BUILD_TYPE) \
		-DTORCH_ROOT="$(if $(TORCH_ROOT),$(abspath $(or $(wildcard $(TORCH_ROOT)),$(TORCH_ROOT))),$$($(RUN) -c '$(FIND_TORCH)'))"
	cmake --build "$(STUB_DIR)" $(ARGS)

lint: setup
	$(RUN) -m ruff check .
	$(RUN) -m ruff format --check .
	$(RUN) -m mypy
	$(RUN) -c 'from importlinter.cli import lint_imports_command as main; main()'

setup: $(INSTALLED)

# uv installs a CUDA build of torch several times faster than pip, but ignores pip's mirror settings: hence both.
$(VENV)/.installed-%: pyproject.toml
	test -x $(VENV)/bin/pip || python3 -m venv $(VENV)
	rm -f $(VENV)/.installed-*
	$(RUN) -m pip install --quiet uv
	$(RUN) -m uv pip install --quiet --python $(RUN) --editable '.[dev]' $(foreach r,$(TORCH),'$(r)') \
		|| $(RUN) -m pip install --editable '.[dev]' $(foreach r,$(TORCH),'$(r)')
	touch $@
