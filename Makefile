# `make run` and `make test` set up .venv themselves. PYTHON=... uses that environment as it is.
VENV ?= .venv
BASE_PYTHON ?= $(firstword $(foreach name,python3 python3.13 python3.12 python3.11,\
  $(shell $(name) -c 'import sys; (3, 11) <= sys.version_info < (3, 14) and print(sys.executable)' 2>/dev/null)))
GPU := $(shell nvidia-smi -L 2>/dev/null | grep -q GPU && echo yes)
# FBGEMM publishes wheels for Linux alone.
PEERS := $(if $(filter Linux,$(shell uname -s)),$(if $(GPU),fbgemm-cuda,fbgemm-cpu))
RUN_EXTRAS := $(if $(GPU),cuda)

ifeq ($(origin PYTHON),undefined)
PYTHON := $(VENV)/bin/python
FOR_RUNNING := $(VENV)/.running
FOR_TESTING := $(VENV)/.testing
endif

ARGS ?=
SWEEP ?= regress
REPEATS ?= 5
BASELINE ?= outputs/baseline.json
# The impls that `regress` gates. The sweep's others are controls for the machine's drift.
IMPL ?= $(if $(filter regress,$(SWEEP)),numba)
COMPARE_ARGS ?=
FIGURES_ARGS ?= --commands

.PHONY: help run test lint sanitize memcheck memcheck-pooled racecheck smoke hbc embeddings merge
.PHONY: depthwise depthwise-model sp24 sparse-linear sparse-model tune bench baseline regress selfcheck clean

help: ## List the targets
	@awk -F ':.*## ' '/^[a-z0-9-]+:.*## / {printf "  %-14s %s\n", $$1, $$2}' $(MAKEFILE_LIST)
	@echo 'PYTHON=... uses an existing environment. ARGS="..." adds overrides to a sweep.'

run: $(FOR_RUNNING) ## Check and time the calibration kernels in half precision
	$(PYTHON) -m runner op=hbc dtype=half -m $(ARGS)

# The workers share the cores, so a thread that spins while it waits holds up another.
test: lint ## Lint, check types and run the tests
	OMP_WAIT_POLICY=passive $(PYTHON) -m pytest -q -n auto --maxprocesses 8 --dist loadgroup $(ARGS)

lint: $(FOR_TESTING) ## Run ruff and mypy
	$(PYTHON) -m ruff check .
	$(PYTHON) -m ruff format --check .
	$(PYTHON) -m mypy

# To keep host backtraces, the sanitizer holds on to Python's frames, and so to their tensors.
SANITIZED = --show-backtrace device --target-processes all --error-exitcode 1 --kernel-name kns=ops_ \
	$(PYTHON) -m pytest -q tests/kernels --ignore-glob '*/test_benchmarks.py' $(ARGS)
sanitize: memcheck memcheck-pooled racecheck ## Run the kernels' GPU tests under compute-sanitizer

# Without torch's allocator each tensor has bounds of its own. Tests marked `pooled` cannot do without it.
memcheck: $(FOR_TESTING)
	PYTORCH_NO_CUDA_MEMORY_CACHING=1 compute-sanitizer $(SANITIZED) -m 'gpu and not pooled'

memcheck-pooled: $(FOR_TESTING)
	compute-sanitizer $(SANITIZED) -m 'gpu and pooled' -n 0

racecheck: $(FOR_TESTING)
	compute-sanitizer --tool racecheck $(SANITIZED) -m gpu -k same_bits -n 0

smoke: $(FOR_RUNNING) ## Run every op and variant at its smallest size
	$(PYTHON) -m runner sweep=smoke $(ARGS)

hbc: $(FOR_RUNNING) ## Measure the calibration figures of docs/performance.md
	$(PYTHON) -m runner sweep=hbc $(ARGS)

embeddings: $(FOR_RUNNING) ## Measure the embedding figures of docs/performance.md
	$(PYTHON) -m runner sweep=embeddings $(ARGS)

merge: $(FOR_RUNNING) ## Run the sweep of FBGEMM's merge benchmark
	$(PYTHON) -m runner sweep=merge $(ARGS)

depthwise: $(FOR_RUNNING) ## Measure the depthwise figures of docs/performance.md
	$(PYTHON) -m runner sweep=depthwise $(ARGS)

sp24: $(FOR_RUNNING) ## Measure 2:4 sparsifying and the sparse MLPs
	$(PYTHON) -m runner sweep=sp24 $(ARGS)

sparse-linear: $(FOR_RUNNING) ## Measure the sparse linear layers
	$(PYTHON) -m runner sweep=sparse_linear $(ARGS)

# Makes a folder for a run, and leaves its name in $$out.
NEW_FOLDER = mkdir -p outputs && out=$$(mktemp -d outputs/$@_$$(date +%F_%H-%M-%S)_XXX)
REPEATED = $(if $(SWEEP),sweep=$(SWEEP)) repeats=$(REPEATS) $(ARGS) out=$$out

# A row that fails keeps its own table from being rewritten, and no other.
bench: $(FOR_RUNNING) ## Measure every family, and rewrite the tables of docs/performance.md
	$(NEW_FOLDER) && $(PYTHON) -m runner sweep=bench $(ARGS) out=$$out; status=$$?; \
	test $$status -le 1 && $(PYTHON) -m docs.figures $(FIGURES_ARGS) $$out && exit $$status

depthwise-model: $(FOR_TESTING) ## Measure whole models with converted depthwise layers, and rewrite their tables
	$(NEW_FOLDER) && $(PYTHON) -m runner --config-dir examples sweep=vision $(ARGS) out=$$out && \
	$(PYTHON) -m docs.figures $$out

sparse-model: $(FOR_TESTING) ## Measure sparse models' decoding and quality, and rewrite their tables; takes half an hour
	$(NEW_FOLDER) && $(PYTHON) -m runner --config-dir examples sweep=decode $(ARGS) out=$$out && \
	$(PYTHON) -m docs.figures --quality $$out

tune: $(FOR_RUNNING) ## Tune the library's tiles for this machine's devices, and put them in ops/tuned.json
	$(NEW_FOLDER) && $(PYTHON) -m runner tune sweep=tune $(ARGS) out=$$out && $(PYTHON) -m ops.tuned $$out/tuned.json

baseline: $(FOR_RUNNING) ## Measure SWEEP in REPEATS fresh workers, and keep the result as BASELINE
	$(NEW_FOLDER) && $(PYTHON) -m runner $(REPEATED) && \
	mkdir -p "$(dir $(BASELINE))" && cp $$out/summary.json "$(BASELINE)"

regress: $(FOR_RUNNING) ## Measure SWEEP again until it is decided, and fail unless it is as good as BASELINE
	@test -e "$(BASELINE)" || { echo 'There is no $(BASELINE): run `make baseline` first.' >&2; exit 2; }
	$(NEW_FOLDER) && $(PYTHON) -m runner gate --baseline "$(BASELINE)" $(REPEATED) \
	$(if $(IMPL),--impl $(IMPL)) $(COMPARE_ARGS)

selfcheck: $(FOR_RUNNING) ## Test the measurements themselves; takes an hour on a quiet machine
	$(PYTHON) -m tests.selfcheck $(ARGS)

clean: ## Remove the environment and the tools' caches; runs are kept
	rm -rf $(VENV) build *.egg-info .hypothesis .mypy_cache .pytest_cache .ruff_cache

INSTALL = $(PYTHON) -m pip install --quiet --disable-pip-version-check -c constraints.txt -e

$(VENV)/.running: pyproject.toml constraints.txt
	@test -x $(PYTHON) || test -n "$(BASE_PYTHON)" || { echo 'opsweep needs Python 3.11 to 3.13.' >&2; exit 2; }
	test -x $(PYTHON) || $(BASE_PYTHON) -m venv $(VENV)
	$(INSTALL) '.$(if $(RUN_EXTRAS),[$(RUN_EXTRAS)])'
	$(if $(PEERS),$(INSTALL) '.[$(PEERS)]' || echo 'FBGEMM could not be installed: its rows will be skipped.')
	touch $@

# The tests compile every CUDA kernel, with or without a GPU.
$(VENV)/.testing: $(VENV)/.running
	$(INSTALL) '.[cuda,opencl,problems,slurm,dev]'
	touch $@
