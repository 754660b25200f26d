PYTHON ?= python3
BIN := .venv/bin
LOWEST ?= .venv-lowest

.PHONY: demo test test-lowest lint install

demo: .venv/runs
	$(BIN)/python -m pstl_lightning compare --methods '[zero_shot,finetune,search]' --strategies '[Subspace]' --jobs 2

test: install
	$(BIN)/python -m pytest -n 2

test-lowest: $(LOWEST)/installed
	$(LOWEST)/bin/python -m pytest -n 2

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

# Each dependency at its lower bound. Those have wheels for Python 3.11, and not all for a later one.
$(LOWEST)/installed: pyproject.toml
	$(PYTHON) -m venv $(LOWEST)
	$(LOWEST)/bin/python -m pip install --quiet uv
	$(LOWEST)/bin/uv pip install --quiet --python $(LOWEST)/bin/python --upgrade --resolution lowest-direct \
		--only-binary :all: --requirement pyproject.toml --extra dev
	$(LOWEST)/bin/python -m pip install --quiet --no-deps --editable . lightning-bolts==0.7.0
	touch $@
