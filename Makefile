MODEL ?= HuggingFaceTB/SmolLM2-135M-Instruct
PYTHON ?= python3
BIN := .venv/bin
BUILD_INPUTS := pyproject.toml CMakeLists.txt $(wildcard csrc/*)

.PHONY: serve test lint check-install simulate cross-check

serve: .venv/installed
	$(BIN)/stanchion serve $(MODEL) $(FLAGS)

test: .venv/installed-dev
	$(BIN)/pytest --numprocesses 2 --dist loadfile $(FLAGS)

lint: .venv/installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# The tests share an environment with transformers, whose pins hide what a user would be given.
check-install: .venv/installed-dev
	rm -rf build/plain
	$(PYTHON) -m venv build/plain
	build/plain/bin/pip install --quiet .
	$(BIN)/python -m tests.check_install build/plain

simulate: .venv/installed
	$(BIN)/python -m tests.support.simulation --seeds 100000

cross-check:
	$(PYTHON) -m tests.kernels.cross_check

$(BIN)/pip:
	$(PYTHON) -m venv .venv

.venv/installed: $(BUILD_INPUTS) | $(BIN)/pip
	$(BIN)/pip install --editable .
	touch $@

.venv/installed-dev: $(BUILD_INPUTS) | $(BIN)/pip
	$(BIN)/pip install --editable '.[dev]'
	touch .venv/installed $@
