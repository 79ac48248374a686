# Each target sets up what it needs in a virtual environment. Pass arguments on with ARGS="...".
PYTHON ?= python3
VENV ?= .venv

GPU := $(shell nvidia-smi --list-gpus 2>/dev/null | grep -m1 -o '^GPU')
EMULATE := $(if $(filter Linux-x86_64,$(shell uname -s)-$(shell uname -m)),--emulate)
BIN := $(VENV)/bin
WITH_KERNELS := $(VENV)/with-kernels
WITHOUT_KERNELS := $(VENV)/without-kernels
KERNEL_SOURCES := $(shell find ffi -type f)

.PHONY: train test lint docs setup

# Without a GPU, training does not wait for the kernels to compile.
train: $(if $(GPU)$(wildcard $(WITH_KERNELS)),$(WITH_KERNELS),$(WITHOUT_KERNELS))
	$(BIN)/python examples/train.py $(ARGS)

# Without a GPU, the kernels run on the emulator.
test: $(WITH_KERNELS)
ifdef GPU
	$(BIN)/python tools/gpu_tests.py --no-build --out build/gpu-tests.json $(ARGS)
else
	$(BIN)/python -m pytest -q -n auto $(EMULATE) $(ARGS)
endif

lint: $(WITH_KERNELS)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	find ffi tests -name '*.cc' -o -name '*.cu' -o -name '*.cuh' -o -name '*.h' | xargs $(BIN)/clang-format --dry-run --Werror

# The manual as a site, in build/site.
docs: $(WITH_KERNELS)
	$(BIN)/mkdocs build

setup: $(WITH_KERNELS)

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

$(WITH_KERNELS): pyproject.toml CMakeLists.txt $(KERNEL_SOURCES) | $(BIN)/python
	@echo "Installing, and compiling the kernels. This takes a few minutes."
	$(BIN)/pip install --quiet --editable ".[dev]" $(if $(GPU),"jax[cuda13]")
	@touch $@

$(WITHOUT_KERNELS): pyproject.toml | $(BIN)/python
	JAX_SSM_CUDA=0 $(BIN)/pip install --quiet --editable ".[examples]"
	@touch $@
