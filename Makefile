# Each target sets up what it needs in a virtual environment. Pass arguments on with ARGS="...".
PYTHON ?= python3
VENV ?= .venv

GPU := $(shell nvidia-smi --list-gpus 2>/dev/null | grep -m1 -o '^GPU')
EMULATE := $(if $(filter Linux-x86_64,$(shell uname -s)-$(shell uname -m)),--emulate)
BIN := $(VENV)/bin
INSTALL ?= $(BIN)/pip install --quiet
# Without a GPU nothing could run the compiled kernels, so no target waits for them to compile.
WITH_KERNELS := $(VENV)/with-kernels
WITHOUT_KERNELS := $(VENV)/without-kernels-dev
EXAMPLES_ONLY := $(VENV)/examples-only
DEVELOPMENT := $(if $(GPU),$(WITH_KERNELS),$(WITHOUT_KERNELS))
KERNEL_SOURCES := $(shell find ffi -type f)

.PHONY: train test lint docs setup

train: $(if $(GPU)$(wildcard $(DEVELOPMENT)),$(DEVELOPMENT),$(EXAMPLES_ONLY))
	$(BIN)/python examples/train.py $(ARGS)

# Without a GPU, the kernels run on the emulator.
test: $(DEVELOPMENT)
ifdef GPU
	$(BIN)/python tools/gpu_tests.py --no-build --out build/gpu-tests.json $(ARGS)
else
	OMP_NUM_THREADS=1 $(BIN)/python -m pytest -q -n auto --dist worksteal $(EMULATE) $(ARGS)
endif

lint: $(DEVELOPMENT)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	find ffi tests -name '*.cc' -o -name '*.cu' -o -name '*.cuh' -o -name '*.h' | xargs $(BIN)/clang-format --dry-run --Werror

# The manual as a site, in build/site.
docs: $(DEVELOPMENT)
	$(BIN)/mkdocs build

setup: $(DEVELOPMENT)

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

$(WITH_KERNELS): pyproject.toml CMakeLists.txt $(KERNEL_SOURCES) | $(BIN)/python
	@echo "Installing, and compiling the kernels. This takes a few minutes."
	$(INSTALL) --editable ".[dev]" "jax[cuda13]"
	@touch $@

$(WITHOUT_KERNELS): pyproject.toml | $(BIN)/python
	JAX_SSM_CUDA=0 $(INSTALL) --editable ".[dev]"
	@touch $@

$(EXAMPLES_ONLY): pyproject.toml | $(BIN)/python
	JAX_SSM_CUDA=0 $(INSTALL) --editable ".[examples]"
	@touch $@
