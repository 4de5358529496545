# make run        streams an answer from a small model, on the hardware that it finds
# make test       lints, checks types and imports, and runs the tests
# make test-all   the same, with the long tests

PYTHON ?= python3
VENV ?= .venv
MODEL ?= HuggingFaceTB/SmolLM2-135M-Instruct
PROMPT ?= Why is the sky blue? Answer in two sentences.
export PROMPT

BIN := $(VENV)/bin
INSTALL := $(BIN)/python -m pip install --disable-pip-version-check --constraint ci/constraints.txt
PLUGINS := $(dir $(wildcard plugins/*/pyproject.toml))
SETTINGS := pyproject.toml $(PLUGINS:%=%pyproject.toml) ci/constraints.txt
NATIVE := CMakeLists.txt $(wildcard cmake/* csrc/*/*)

# These installs stay on this machine, so nvcc need build only for its cards.
CARDS = $(shell nvidia-smi --query-gpu=compute_cap --format=csv,noheader 2>/dev/null | grep '^[0-9]')
TORCH_CUDA_ARCH_LIST ?= $(CARDS)

# Each process takes one core, and each loads its own torch and models.
PYTEST := OMP_NUM_THREADS=1 $(BIN)/pytest --numprocesses logical --maxprocesses 4 --dist loadfile

.PHONY: run test test-all lint

run: $(VENV)/.run
	$(BIN)/ferrule chat $(MODEL) --prompt "$$PROMPT" --temperature 0 --max-tokens 256

test: lint $(VENV)/.formats
	$(PYTEST) -m "not long"

test-all: lint $(VENV)/.formats
	$(PYTEST)

lint: $(VENV)/.test
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/clang-format --dry-run --Werror $(wildcard csrc/*/*)
	$(BIN)/mypy
	$(BIN)/lint-imports

$(VENV)/.core: pyproject.toml ci/constraints.txt | $(BIN)/pip
	$(INSTALL) --editable .
	@touch $@

$(VENV)/.run: $(VENV)/.core $(SETTINGS) $(NATIVE) ci/hardware.py
	export TORCH_CUDA_ARCH_LIST="$(TORCH_CUDA_ARCH_LIST)" && \
	folders=$$($(BIN)/python ci/hardware.py) && \
	for folder in $$folders; do $(INSTALL) --editable $$folder || exit; done
	@touch $@

$(VENV)/.test: $(VENV)/.core $(SETTINGS) $(NATIVE) ci/requirements.txt
	TORCH_CUDA_ARCH_LIST="$(or $(TORCH_CUDA_ARCH_LIST),8.0)" \
	$(INSTALL) --requirement ci/requirements.txt $(PLUGINS:%=--editable %)
	@touch $@

$(VENV)/.formats: ci/formats.txt ci/constraints.txt | $(BIN)/pip
	rm -rf $(VENV)/formats
	BUILD_CUDA_EXT=0 $(INSTALL) --no-deps --no-compile --target $(VENV)/formats --requirement ci/formats.txt
	@touch $@

$(BIN)/pip:
	@$(PYTHON) -c 'import sys; sys.version_info >= (3, 11) or sys.exit("ferrule needs Python 3.11 or later: name one, as in make PYTHON=python3.12")'
	$(PYTHON) -m venv $(VENV)
