MODEL ?= HuggingFaceTB/SmolLM2-135M-Instruct
PYTHON ?= python3
BIN := .venv/bin
BUILD_INPUTS := pyproject.toml CMakeLists.txt $(wildcard csrc/*/*)
QUICK := tests/core tests/ops tests/worker tests/text tests/engine tests/backends/native \
	tests/models/test_configs.py tests/models/test_scores.py

.PHONY: serve test quick lint wheel check-install simulate cross-check

serve: .venv/installed
	$(BIN)/stanchion serve $(MODEL) $(FLAGS)

test: .venv/installed-dev build/triton-oldest
	$(BIN)/pytest --numprocesses 2 --dist loadfile $(FLAGS)

# No servers, Ray or Triton, and no sweeps over features and splits.
quick: .venv/installed-dev
	$(BIN)/pytest --numprocesses 2 --dist loadfile $(FLAGS) $(QUICK)

lint: .venv/installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# auditwheel tags it with the oldest glibc that it can run on.
wheel: build/wheel-tools
	rm -rf build/wheel dist
	$</bin/pip wheel --quiet --no-deps --wheel-dir build/wheel .
	PATH="$(CURDIR)/$</bin:$$PATH" auditwheel repair --wheel-dir dist build/wheel/*.whl

# The tests share an environment with transformers, whose pins hide what a user would be given.
check-install: .venv/installed-dev wheel
	rm -rf build/plain
	$(PYTHON) -m venv build/plain
	PATH="$(CURDIR)/build/plain/bin" build/plain/bin/pip install --quiet --only-binary :all: dist/*.whl
	$(BIN)/python -m tests.check_install build/plain

simulate: .venv/installed
	$(BIN)/python -m tests.support.simulation --seeds 100000
	$(BIN)/python -m tests.support.simulation_fleet --replicas 64

cross-check:
	$(PYTHON) -m tests.backends.native.cross_check

# The compile test also runs under the oldest Triton that pyproject.toml accepts.
build/triton-oldest: | $(BIN)/pip
	$(BIN)/pip install --quiet --no-deps --target $@ 'triton==3.6.*'

build/wheel-tools:
	$(PYTHON) -m venv $@
	$@/bin/pip install --quiet auditwheel patchelf

$(BIN)/pip:
	$(PYTHON) -m venv .venv

.venv/installed: $(BUILD_INPUTS) | $(BIN)/pip
	$(BIN)/pip install --editable .
	touch $@

.venv/installed-dev: $(BUILD_INPUTS) | $(BIN)/pip
	$(BIN)/pip install --upgrade --upgrade-strategy eager --editable '.[dev]'
	touch .venv/installed $@
