PYTHON ?= python3
GPU_PYTHON ?= 3.12
BIN := .venv/bin
INSTALL := $(BIN)/python -m pip install --quiet --constraint constraints.txt
BUILD_INPUTS := pyproject.toml constraints.txt CMakeLists.txt $(wildcard csrc/*.* csrc/*/*.*)
BENCHMARKS := counts gmm experts softmax attention runtime
SLOW_BENCHMARKS := training quantized dpo agreement context checkpoint saving data plan plan_time trial

JAX_TESTS := tests/ops/pallas tests/ops/matmul tests/integrations/test_jax.py
OLDEST_JAX := $(shell sed -n 's/^pallas = \["jax>=\(.*\)"\]/\1/p' pyproject.toml)

TRANSFORMERS_TESTS := $(addprefix tests/, train/test_against_transformers.py train/test_stage.py \
	train/test_gpu_path.py integrations/test_attention.py integrations/test_experts.py \
	checkpoint/test_hf.py compatibility/test_stored_runs.py test_counts.py)
# A newer huggingface_hub announces a pytest plugin, which the one that hides it does not have.
ON_OLDEST := OMP_NUM_THREADS=1 PYTHONPATH=$(CURDIR)/.venv/oldest PYTEST_DISABLE_PLUGIN_AUTOLOAD=1 \
	$(BIN)/python -m pytest -p xdist -n 2
floor = $(shell sed -n 's/^ *"$(1)>=\([0-9.]*\).*/\1/p' pyproject.toml)

.PHONY: demo test lint test-large test-exhaustive test-jax test-oldest test-torchax models reference
.PHONY: test-kills test-cluster test-oldest-torch bench bench-all gpu-check gpu-deps tpu-check constraints

demo: .venv/product
	$(BIN)/python examples/demo.py

# The suite starts many ranks, so it runs on the CPU. `make gpu-check` is for a GPU.
test: lint
	CUDA_VISIBLE_DEVICES= OMP_NUM_THREADS=1 $(BIN)/pytest -n 2 --dist loadfile --timeout 900

lint: .venv/tools
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

test-large: .venv/tools
	$(BIN)/pytest -m large

test-exhaustive: .venv/tools
	$(BIN)/pytest -m exhaustive

test-kills: .venv/tools
	CUDA_VISIBLE_DEVICES= OMP_NUM_THREADS=1 $(BIN)/pytest -m large tests/train/test_kills.py

test-cluster: .venv/tools
	CUDA_VISIBLE_DEVICES= $(BIN)/pytest -m cluster tests/train/cluster

# The oldest JAX that we declare, and the newest that this Python can have.
test-jax: .venv/tools
	for pin in '==$(OLDEST_JAX)' ''; do \
		rm -rf .venv/jax && \
		$(BIN)/python -m pip install --quiet --target .venv/jax "jax$$pin" "jaxlib$$pin" && \
		PYTHONPATH=.venv/jax $(BIN)/pytest -n 2 $(JAX_TESTS) -k 'pallas or jax' || exit; \
	done

# The oldest transformers and Triton that we declare. Triton 3.6's interpreter fails on NumPy 2.4.
test-oldest: .venv/tools
	rm -rf .venv/oldest
	$(BIN)/python -m pip install --quiet --target .venv/oldest \
		transformers==$(call floor,transformers) triton==$(call floor,triton) 'numpy<2.4'
	$(ON_OLDEST) $(TRANSFORMERS_TESTS)
	$(ON_OLDEST) tests/ops -k triton

# FSDP2 and the pipeline schedules differ most between versions.
test-oldest-torch: .venv/tools
	rm -rf .venv/oldest-torch
	$(BIN)/python -m pip install --quiet --target .venv/oldest-torch torch==$(call floor,torch)
	CUDA_VISIBLE_DEVICES= OMP_NUM_THREADS=1 PYTHONPATH=$(CURDIR)/.venv/oldest-torch $(BIN)/pytest -n 2 \
		$(addprefix tests/train/test_, layouts.py long_rows.py resume.py saving.py)

# torchax 0.0.13 does not import on torch 2.13, so it has an environment of its own.
test-torchax: | $(BIN)/python
	$(PYTHON) -m venv .venv/torchax
	.venv/torchax/bin/pip install --quiet 'torch<2.13' torchax flax hypothesis pytest -e '.[pallas]'
	.venv/torchax/bin/pytest tests/torchax

models: .venv/tools
	OMP_NUM_THREADS=1 $(BIN)/python -m scripts.models $(TYPES)

reference: .venv/tools
	$(BIN)/python -m scripts.reference > docs/reference.md

bench: .venv/tools
	for name in $(BENCHMARKS); do $(BIN)/python -m benchmarks.$$name || exit; done

bench-all: bench
	for name in $(SLOW_BENCHMARKS); do $(BIN)/python -m benchmarks.$$name || exit; done

# With the machine's own Python and packages: a GPU host may have no network.
gpu-check:
	$(PYTHON) -m scripts.gpu_check

# The packages that a GPU host may lack, with their own needs, to copy there with the checkout.
gpu-deps:
	rm -rf build/gpu-deps
	$(PYTHON) -m pip install --quiet --constraint constraints.txt --target build/gpu-deps \
		--python-version $(GPU_PYTHON) --only-binary :all: cloudpickle filelock tomlkit xopen

tpu-check:
	PYTHONPATH=src $(PYTHON) -m scripts.tpu_check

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
