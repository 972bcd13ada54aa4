PYTHON ?= python3
BIN := .venv/bin

.PHONY: install demo test test-gpu test-editors lint vsix

install: .venv/.installed

.venv/.installed: pyproject.toml
	$(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --quiet --editable .
	touch $@

.venv/.installed-dev: .venv/.installed
	$(BIN)/python -m pip install --quiet --editable '.[dev]'
	touch $@

demo: install
	@PATH="$(CURDIR)/$(BIN):$$PATH" sh examples/demo.sh

test: .venv/.installed-dev
	$(BIN)/pytest --numprocesses auto --maxprocesses 8 --dist loadfile

test-gpu: .venv/.installed-dev
	$(BIN)/pytest -m gpu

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
