PYTHON ?= python3
BIN := .venv/bin

.PHONY: run test test-all fuzz load emulate install-test lint bench bench-avx2 report cuda example

run: .venv/has-core
	$(BIN)/matmill bench

test: .venv/has-test
	$(BIN)/pytest -n auto --quick

test-all: .venv/has-test
	$(BIN)/pytest -n auto

fuzz: .venv/has-test
	$(BIN)/python tests/fuzz.py
	$(BIN)/python tests/fuzz_files.py
	$(BIN)/python tests/fuzz_programs.py
	$(BIN)/python tests/fuzz_onnx.py
	$(BIN)/python tests/torch_exports.py
	$(BIN)/python tests/torch_samples.py

load: .venv/has-test
	$(BIN)/python tests/load.py

emulate: .venv/has-test
	tools/install_emulators
	$(BIN)/pytest -n auto -m emulated

install-test: .venv/has-test
	$(BIN)/pytest -n auto -m installs

lint: .venv/has-lint
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

bench: .venv/has-bench
	env -u OPENBLAS_CORETYPE -u OPENBLAS_L2_SIZE $(BIN)/python -m benchmarks $(SUITES)

# The tables of docs/benchmarks.md that TABLES names, or all. llama.cpp is built for this CPU.
report: .venv/has-bench build/avx2_only.so
	$(BIN)/pip install --quiet llama-cpp-python
	env -u OPENBLAS_CORETYPE -u OPENBLAS_L2_SIZE $(BIN)/python -m benchmarks.report $(TABLES)

# The suites on a CPU with AVX-512, from which everything after AVX2 is hidden.
bench-avx2: .venv/has-bench build/avx2_only.so
	env -u OPENBLAS_CORETYPE -u OPENBLAS_L2_SIZE LD_PRELOAD=$(CURDIR)/build/avx2_only.so \
		$(BIN)/python -m benchmarks $(SUITES)

build/avx2_only.so: benchmarks/native/avx2_only.c
	mkdir -p build
	$(CC) -O2 -shared -fPIC -Wl,-z,initfirst $< -o $@

# Needs an NVIDIA GPU, and an environment with CuPy, PyTorch for CUDA, pytest and ".[cuda]".
cuda:
	$(PYTHON) -m pytest tests/gpu/test_gpu.py -k "torch or cupy"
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
