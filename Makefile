# Each target sets up what it needs, in .venv.
#
#   make demo ARGS="--model flux"      pass flags to the command
#   make test TORCH="torch==2.11.*"    choose the torch release
#   make bench PYTHON=python3          use an interpreter as it is and install nothing (offline machines)

VENV = .venv
TORCH = torch
ARGS =
PYTHON =

ifeq ($(PYTHON),)
RUN = $(VENV)/bin/python
# Named after the request, so that asking for another torch installs again.
INSTALLED = $(VENV)/.installed-$(firstword $(shell echo '$(TORCH)' | cksum))
else
RUN = PYTHONPATH="$(CURDIR)$${PYTHONPATH:+:$$PYTHONPATH}" $(PYTHON)
INSTALLED =
endif

.PHONY: demo test bench bench-fused memcheck lint setup

demo: setup
	$(RUN) -m torch_tunedops demo $(ARGS)

test: setup
	$(RUN) -m pytest $(ARGS)

bench: setup
	$(RUN) -m benchmarks.attention $(ARGS)

bench-fused: setup
	$(RUN) -m benchmarks.fused $(ARGS)

# Without its cache, the allocator gives each tensor a block of its own, whose end the sanitizer can see.
memcheck: setup
	PYTORCH_NO_CUDA_MEMORY_CACHING=1 compute-sanitizer --tool memcheck --error-exitcode 1 \
		env $(RUN) -m pytest tests/ops/attention/test_ragged.py tests/ops/test_ragged.py $(ARGS)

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
