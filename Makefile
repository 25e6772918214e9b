PYTHON ?= python3
TORCH_INDEX ?= https://download.pytorch.org/whl/cpu
TORCH := torch==2.13.0+cpu
BIN := .venv/bin

.PHONY: run test lint types bench

run: .venv/.installed
	$(BIN)/torchkiln serve --examples

test: lint types
	$(BIN)/pytest -q

lint: .venv/.installed-test
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .

# mypy does not follow setuptools' package map, so it reads a tree of links shaped like the wheel.
types: .venv/.installed-test
	rm -rf build/tree && mkdir -p build/tree/torchkiln
	ln -s $(CURDIR)/torchkiln/* $(CURDIR)/frontend $(CURDIR)/backend $(CURDIR)/service build/tree/torchkiln/
	cd build/tree && $(CURDIR)/$(BIN)/mypy --config-file $(CURDIR)/pyproject.toml --cache-dir $(CURDIR)/.mypy_cache torchkiln

bench: .venv/.installed-bench
	$(BIN)/torchkiln bench

# The CPU build goes in first: left to itself, pip picks several gigabytes of CUDA.
.venv/.torch:
	$(PYTHON) -m venv .venv
	$(BIN)/pip install -q "$(TORCH)" || $(BIN)/pip install -q "$(TORCH)" --index-url $(TORCH_INDEX)
	touch $@

.venv/.installed: pyproject.toml setup.py .venv/.torch
	$(BIN)/pip install -q -e .
	touch $@

.venv/.installed-%: pyproject.toml setup.py .venv/.torch
	$(BIN)/pip install -q -e ".[$*]"
	touch $@
