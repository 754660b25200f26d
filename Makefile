PYTHON ?= python3
BIN := .venv/bin

.PHONY: demo test lint install

demo: .venv/runs
	$(BIN)/python -m pstl_lightning compare --methods '[zero_shot,finetune,search]' --strategies '[Subspace]' --jobs 2

test: install
	$(BIN)/python -m pytest -n 2

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy --strict pstl_lightning
	$(BIN)/lint-imports

install: .venv/installed

.venv/runs: pyproject.toml
	$(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --quiet --editable .
	touch $@

.venv/installed: pyproject.toml
	$(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --quiet --editable '.[dev]'
	$(BIN)/python -m pip install --quiet --no-deps lightning-bolts==0.7.0  # for the recipe in docs/reuse.md
	touch $@ .venv/runs
