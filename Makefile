PYTHON ?= python3
TORCH_INDEX ?= https://download.pytorch.org/whl/cpu
TORCH := torch==2.13.0+cpu
BIN := .venv/bin

.PHONY: run test test-slow test-matrix supported-python quick lint tree types docs bench fuzz ops runtime-wheel image-test

run: .venv/.installed
	$(BIN)/torchkiln serve --examples

# Several test processes share the cores, so idle threads must not spin.
PYTEST := OMP_WAIT_POLICY=passive $(BIN)/pytest -q --numprocesses logical --maxprocesses 4 --dist loadfile --no-loadscope-reorder
QUICK := tests/torchkiln/test_field_cases.py tests/torchkiln/test_model_cases.py tests/torchkiln/test_judge.py \
	tests/backend/test_printed_rewrites.py tests/backend/test_verifier.py tests/backend/test_contractions.py \
	tests/backend/test_index.py tests/backend/test_runtime.py tests/frontend/lowering/test_routes.py \
	tests/frontend/test_signatures.py tests/frontend/test_mutation.py tests/test_conventions.py

test: lint types .venv/kserve
	$(PYTEST) -m "not slow"

test-slow: .venv/.installed-test
	$(PYTEST) -m slow

# Each supported pair of Python and PyTorch, in an environment of its own.
test-matrix: supported-python
	$(PYTHON) .ci/matrix.py --index $(TORCH_INDEX) $(ARGS)

quick: lint
	$(PYTEST) $(QUICK)

docs: .venv/.installed
	$(BIN)/python docs/list_errors.py

lint: tree
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	cd build/tree && $(CURDIR)/$(BIN)/lint-imports --no-cache $(CURDIR)/pyproject.toml

types: tree
	cd build/tree && $(CURDIR)/$(BIN)/mypy --config-file $(CURDIR)/pyproject.toml --cache-dir $(CURDIR)/.mypy_cache torchkiln

# Checkers do not follow setuptools' package map, so they read a tree of links shaped like the wheel.
tree: .venv/.installed-test
	rm -rf build/tree && mkdir -p build/tree/torchkiln
	ln -s $(CURDIR)/torchkiln/* $(CURDIR)/frontend $(CURDIR)/backend $(CURDIR)/service build/tree/torchkiln/

bench: .venv/.installed-bench
	$(BIN)/torchkiln bench $(ARGS)

# The long checks: benchmarks/NAME.py is `make bench-NAME`.
bench-%: .venv/.installed-test .venv/.installed-bench
	$(BIN)/python -m benchmarks.$* $(ARGS)

fuzz: .venv/.installed-test
	$(BIN)/python -m benchmarks.fuzz $(ARGS)

ops: .venv/.installed-test
	$(BIN)/python -m benchmarks.operator_sweep $(ARGS)

runtime-wheel:
	$(PYTHON) -m venv build/pip
	build/pip/bin/pip wheel -q --no-deps --wheel-dir dist ./runtime

image-test:
	docker/image-test.sh

supported-python:
	@$(PYTHON) -c 'import sys; v = sys.version_info[:2]; sys.exit(None if (3, 11) <= v <= (3, 13) else \
	"TorchKiln needs Python 3.11 to 3.13, and $(PYTHON) is %d.%d. Choose another: make PYTHON=python3.12" % v)'

# The CPU build goes in first: left to itself, pip picks several gigabytes of CUDA.
# Debian 12's own pip cannot read PyTorch's index.
.venv/.torch:
	@$(MAKE) -s supported-python
	$(PYTHON) -m venv .venv
	$(BIN)/pip install -q --upgrade pip
	$(BIN)/pip install -q "$(TORCH)" || $(BIN)/pip install -q "$(TORCH)" --index-url $(TORCH_INDEX)
	touch $@

.venv/.installed: pyproject.toml setup.py .venv/.torch
	$(BIN)/pip install -q -e .
	touch $@

.PRECIOUS: .venv/.installed-%
.venv/.installed-%: pyproject.toml setup.py .venv/.torch
	$(BIN)/pip install -q -e ".[$*]"
	touch $@

# KServe's client needs an older psutil than the server does.
.venv/kserve: | .venv/.torch
	$(PYTHON) -m venv $@
	$@/bin/pip install -q --no-compile kserve || { rm -rf $@; exit 1; }
