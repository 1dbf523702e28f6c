BIN := .venv/bin
INSTALL := $(BIN)/python -m pip install --quiet --disable-pip-version-check

.PHONY: demo test sweep lint bench

demo: .venv/core.stamp
	@$(BIN)/python examples/demo.py

test: lint
	$(BIN)/pytest -q -n 2

sweep: .venv/dev.stamp
	$(BIN)/pytest -q -n 2 -m sweep

lint: .venv/dev.stamp
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/pyright

bench: .venv/dev.stamp
	for name in stages fusion training recompute interpreter; do $(BIN)/python benchmarks/$$name.py || exit; done

$(BIN)/python:
	python3 -m venv .venv

.venv/core.stamp: pyproject.toml | $(BIN)/python
	$(INSTALL) -e .
	@touch $@

.venv/dev.stamp: pyproject.toml | $(BIN)/python
	$(INSTALL) -e '.[dev]'
	@touch $@ .venv/core.stamp
