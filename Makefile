PYTHON ?= python3
# Pin a build with, for example, TORCH=torch==2.13.0.
TORCH ?= torch>=2.11
BIN := .venv/bin

.PHONY: demo test lint docs

demo: .venv/installed
	$(BIN)/fitbooth demo

test: .venv/installed-dev
	$(BIN)/pytest -q -n auto --maxprocesses 4 --dist loadfile

lint: .venv/installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# Rewrites the generated parts of docs/.
docs: .venv/installed
	$(BIN)/python -m trainer.recipe.reference
	$(BIN)/python -m trainer.bench.tables

.venv/installed: pyproject.toml
	$(PYTHON) -m venv .venv
	$(BIN)/pip install '$(TORCH)'
	$(BIN)/pip install -e .
	touch $@

.venv/installed-dev: .venv/installed
	$(BIN)/pip install -e '.[dev]'
	touch $@
