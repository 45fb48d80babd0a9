PYTHON ?= python3
VENV ?= .venv
BIN := $(abspath $(VENV))/bin
INSTALL := $(BIN)/uv pip install --quiet --python $(BIN)/python --constraint requirements/pins.txt

export PATH := $(BIN):$(PATH)
# Without bytecode, every process that a test starts would compile its libraries again.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo test lint test-services bench pins

demo: $(VENV)/.demo
	tunery run examples/digits/sweep.yaml --fresh

test: lint
	pytest -q -n 2

lint: $(VENV)/.dev
	ruff check .
	ruff format --check .
	mypy
	lint-imports --no-logo

test-services: $(VENV)/.services
	pytest -q -m services

bench: $(VENV)/.bench
	python benchmarks/overhead.py

pins: $(BIN)/uv
	uv pip compile --quiet --universal --python-version 3.11 --no-header --no-annotate \
		--all-extras --group dev --group bench pyproject.toml -o requirements/pins.txt

$(BIN)/uv:
	$(PYTHON) -m venv $(VENV)
	$(BIN)/python -m pip install --quiet --requirement requirements/installer.txt

$(VENV)/.demo: pyproject.toml requirements/pins.txt | $(BIN)/uv
	$(INSTALL) --editable ".[examples]"
	@touch $@

$(VENV)/.dev $(VENV)/.bench: $(VENV)/.%: $(VENV)/.demo
	$(INSTALL) --group $*
	@touch $@

# pip, unlike uv, follows the machine's pip settings, which may point to a CPU build of torch.
$(VENV)/.services: $(VENV)/.dev requirements/services.txt
	$(BIN)/python -m pip install --quiet --no-compile --requirement requirements/services.txt
	@touch $@
