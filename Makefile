PYTHON ?= python3
BIN := .venv/bin
INSTALL := $(BIN)/python -m pip install --quiet --constraint constraints.txt
BUILD_INPUTS := pyproject.toml constraints.txt CMakeLists.txt $(wildcard csrc/*.* csrc/*/*.*)
BENCHMARKS := gmm experts softmax runtime
SLOW_BENCHMARKS := training checkpoint data plan trial

.PHONY: demo test lint test-large test-exhaustive models bench bench-all gpu-check constraints

demo: .venv/product
	$(BIN)/python examples/demo.py

test: lint
	OMP_NUM_THREADS=1 $(BIN)/pytest -n 2 --dist loadfile --timeout 900

lint: .venv/tools
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

test-large: .venv/tools
	$(BIN)/pytest -m large

test-exhaustive: .venv/tools
	$(BIN)/pytest -m exhaustive

models: .venv/tools
	OMP_NUM_THREADS=1 $(BIN)/python -m scripts.models $(TYPES)

bench: .venv/tools
	for name in $(BENCHMARKS); do $(BIN)/python -m benchmarks.$$name || exit; done

bench-all: bench
	for name in $(SLOW_BENCHMARKS); do $(BIN)/python -m benchmarks.$$name || exit; done

# With the machine's own Python and packages: a GPU host may have no network.
gpu-check:
	$(PYTHON) scripts/gpu_check.py

# Pins what is installed now. Local version labels, such as +cpu, belong to one machine.
constraints: .venv/tools
	$(BIN)/python -m pip list --format freeze --exclude shardwise --exclude pip --exclude triton \
		| sed 's/+.*//' > constraints.txt

$(BIN)/python:
	$(PYTHON) -m venv .venv

.venv/product: $(BUILD_INPUTS) | $(BIN)/python
	$(INSTALL) --editable .
	touch $@

.venv/tools: $(BUILD_INPUTS) | $(BIN)/python
	$(INSTALL) --editable '.[dev]'
	touch .venv/product $@
