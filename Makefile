PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
# Idle OpenMP threads must sleep, or they spin on the cores that the other workers need.
PYTEST := OMP_WAIT_POLICY=passive $(BIN)/python -m pytest -n auto --maxprocesses 8
NATIVE := $(shell find csrc -type f)
TESTED := $(addprefix $(VENV)/.,train test lightning huggingface trainers)

.PHONY: demo test lint hooks bench sanitize test-torch-2.11 test-triton-3.6 wheel install-check \
	gpu-check gpu-sweep

demo: $(VENV)/.train
	$(BIN)/ndsgd demo

test: $(TESTED)
	$(PYTEST)

lint: $(TESTED) $(VENV)/.lint
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/clang-format --dry-run --Werror $(NATIVE)

hooks: $(VENV)/.lint
	$(BIN)/pre-commit install

bench: $(VENV)/.train $(VENV)/.bench $(VENV)/.trainers
	$(BIN)/python -m pytest bench

# Builds the C++ with AddressSanitizer and UBSan apart from the normal build, and runs the ops' tests
# on each instruction set. Python itself is not instrumented, so the runtimes are preloaded.
SANITIZERS := -fsanitize=address,undefined,float-cast-overflow -fno-sanitize-recover=all
SANITIZED := build/sanitize
sanitize: $(VENV)/.train $(VENV)/.test
	CPPFLAGS="$(SANITIZERS)" LDFLAGS="$(SANITIZERS)" \
		NDSGD_OPTIMIZE=-O1 NDSGD_BUILD_TARGETS=baseline,avx2,avx512 \
		$(BIN)/python setup.py --quiet build --build-base $(SANITIZED) --build-lib $(SANITIZED)/lib
	LD_PRELOAD="$$($(CXX) -print-file-name=libasan.so) $$($(CXX) -print-file-name=libstdc++.so)" \
		ASAN_OPTIONS=detect_leaks=0 NDSGD_SANITIZED=$(SANITIZED)/lib \
		$(BIN)/pytest -o "pythonpath=$(SANITIZED)/lib ." --capture=sys tests/ops \
		tests/backends/test_cpu_search.py -k "cpu and not compile and not billion"

# The oldest supported torch and Triton are kept beside the environment's own, whose CUDA libraries
# they share. The tests that import torchvision are left out, as it is built for one torch only.
test-torch-2.11: $(TESTED) $(VENV)/torch-2.11
	PYTHONPATH=$(abspath $(VENV))/torch-2.11 $(PYTEST) tests/clipping \
		--ignore tests/clipping/test_libraries.py -k "not an_input_of_a_subclass"

test-triton-3.6: $(VENV)/.train $(VENV)/.test $(VENV)/triton-3.6
	PYTHONPATH=$(VENV)/triton-3.6 $(PYTEST) -k "triton or gpu"

$(VENV)/torch-2.11 $(VENV)/triton-3.6: | $(BIN)/python
	$(BIN)/python -m pip install --quiet --no-deps --target $@ "$(subst -,==,$(@F)).*"

# The wheel is built from the sdist, so it also shows that the sdist is complete. auditwheel refuses
# a wheel without native code, and finds patchelf on the PATH.
wheel: $(VENV)/.wheel
	rm -rf build/dist
	$(BIN)/python -m build --outdir build/dist
	PATH="$(abspath $(BIN)):$$PATH" auditwheel repair --wheel-dir dist build/dist/*.whl
	cp build/dist/*.tar.gz dist/

install-check:
	$(PYTHON) tests/install_check.py $(TORCH)

# These two use $(PYTHON) as it is, so they need no network.
gpu-check:
	$(PYTHON) -m tests.backends.gpu.check

gpu-sweep:
	$(PYTHON) -m bench.gpu.sweep $(TILES)

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

# The package is built once, with the trainer; the other extras only add their requirements.
$(VENV)/.train: pyproject.toml setup.py $(NATIVE) | $(BIN)/python
	$(BIN)/python -m pip install --quiet --editable ".[train]"
	touch $@

$(addprefix $(VENV)/.,test lint bench lightning huggingface trainers wheel): $(VENV)/.%: pyproject.toml | $(BIN)/python
	$(BIN)/python -c "import tomllib; print(*tomllib.load(open('$<', 'rb'))['project']['optional-dependencies']['$*'], sep='\n')" > $@.txt
	$(BIN)/python -m pip install --quiet --requirement $@.txt
	touch $@
