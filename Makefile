PYTHON ?= python3
# Installed first and by exact version, so that pip takes the build you choose. For a CPU-only build:
#   make install TORCH_INDEX=https://download.pytorch.org/whl/cpu
TORCH ?= torch==2.13.0
TORCH_INDEX ?=
EXPERIMENT ?= kline_tokenizer
ARGS ?=
SCRIPTS := $(if $(filter Windows_NT,$(OS)),Scripts,bin)
BIN := .venv/$(SCRIPTS)
LOWEST := .venv/lowest
READERS := $(addprefix tests/,files kline/candles text/corpus translation/corpus test_ordinary_files.py cli/test_commands.py)

.PHONY: install run test lint bench gpu-check test-lowest

install: .venv/installed

.venv/installed: pyproject.toml
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet $(if $(TORCH_INDEX),--index-url $(TORCH_INDEX)) '$(TORCH)'
	$(BIN)/pip install --quiet --editable '.[dev]'
	touch $@

run: install
	$(BIN)/python -m lmtrain.run experiment=$(EXPERIMENT) $(ARGS)

test: install
	$(BIN)/pytest --numprocesses 2 --dist loadfile $(ARGS)

# make bench DATA=folder PEERS=folder; benchmarks/speed.py says what they hold.
bench: install
	$(BIN)/pip install --quiet --editable '.[bench]'
	$(BIN)/pip install --quiet --no-deps litgpt==0.5.13  # its pin of huggingface-hub would hold transformers back
	$(BIN)/python benchmarks/speed.py '$(DATA)' '$(PEERS)' "$$(mktemp -d)/bench" $(ARGS)

# The readers' tests, at the lowest version of each dependency that pyproject.toml allows.
test-lowest:
	$(PYTHON) -m venv $(LOWEST)
	$(LOWEST)/$(SCRIPTS)/pip install --quiet --no-compile $(if $(TORCH_INDEX),--index-url $(TORCH_INDEX)) '$(TORCH)'
	$(LOWEST)/$(SCRIPTS)/pip install --quiet --no-compile --editable . $$($(PYTHON) tests/helpers/lowest_versions.py) \
		openpyxl polars pytest pytest-xdist
	$(LOWEST)/$(SCRIPTS)/pytest --numprocesses 2 --dist loadfile $(or $(ARGS),$(READERS))

# With ARGS='--kronos folder', it also times upstream's tokenizer.
gpu-check: install
	$(BIN)/python checks/gpu_check.py $(ARGS)

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache
	$(BIN)/deptry src
