PYTHON ?= python3
BIN := .venv/bin

.PHONY: run test fuzz emulate install-test lint bench cuda example

run: .venv/has-core
	$(BIN)/matmill bench

test: .venv/has-test
	$(BIN)/pytest -n auto

fuzz: .venv/has-core
	$(BIN)/python tests/fuzz.py

emulate: .venv/has-test
	tools/install_emulators
	$(BIN)/pytest -n auto -m emulated

install-test: .venv/has-test
	$(BIN)/pytest -m installs

lint: .venv/has-lint
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

bench: .venv/has-bench
	env -u OPENBLAS_CORETYPE -u OPENBLAS_L2_SIZE $(BIN)/python -m benchmarks $(SUITES)

# Needs an NVIDIA GPU, and an environment with CuPy, PyTorch for CUDA, pytest and ".[cuda]".
cuda:
	$(PYTHON) -m pytest tests/test_gpu.py -k "torch or cupy"
	$(PYTHON) -m benchmarks.cuda

example: .venv/has-examples
	$(BIN)/python examples/embed.py

.venv/has-core: pyproject.toml
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --editable .
	touch $@

.venv/has-%: .venv/has-core
	$(BIN)/pip install --quiet --editable ".[$*]"
	touch $@
