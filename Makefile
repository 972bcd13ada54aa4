PYTHON ?= python3
BIN := .venv/bin
PIP_INSTALL := $(BIN)/python -m pip install --quiet --disable-pip-version-check
TOO_OLD := kopt needs Python 3.11 or newer, and $(PYTHON) is older. Name another, as in: make demo PYTHON=python3.12

.PHONY: install demo test test-gpu test-editors lint vsix

install: .venv/.installed

# The version is checked first, since a .venv keeps the interpreter that first made it.
.venv/.installed: pyproject.toml
	@$(PYTHON) -c 'import sys; sys.version_info >= (3, 11) or sys.exit("$(TOO_OLD)")'
	$(PYTHON) -m venv .venv
	$(PIP_INSTALL) --editable .
	touch $@

.venv/.installed-dev: .venv/.installed
	$(PIP_INSTALL) --editable '.[dev]'
	touch $@

demo: install
	@PATH="$(CURDIR)/$(BIN):$$PATH" sh examples/demo.sh

# By default the files with the fewest tests run last, and those are the longest.
test: .venv/.installed-dev
	$(BIN)/pytest --numprocesses auto --maxprocesses 8 --dist loadfile --no-loadscope-reorder

test-gpu: .venv/.installed-dev
	$(BIN)/pytest -m 'gpu and counters' --numprocesses 3 --dist loadfile
	$(BIN)/pytest -m 'gpu and not counters' --numprocesses auto --maxprocesses 16 --dist worksteal

test-editors: .venv/.installed-dev
	$(MAKE) -C editors test

lint: .venv/.installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports
	$(MAKE) -C editors lint

vsix: .venv/.installed-dev
	$(MAKE) -C editors package
