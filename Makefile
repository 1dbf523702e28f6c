BIN := .venv/bin
INSTALL := $(BIN)/python -m pip install --quiet --disable-pip-version-check
# pip compiles what it installs, but not an editable checkout, and Python may be told to keep no bytecode itself.
COMPILE := $(BIN)/python -m compileall -q dialects analysis formats drr spmd runtime verify passes planner pir distributed tools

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

BENCHMARKS := partition stack fusion files growth report jobs prediction traffic training recipe recompute interpreter \
	building collectives parameter_server datasets inference verification planner xla

bench: .venv/bench.stamp
	@$(COMPILE)
	for name in $(BENCHMARKS); do $(BIN)/python benchmarks/$$name.py || exit; done

$(BIN)/python:
	python3 -m venv .venv

.venv/core.stamp: pyproject.toml | $(BIN)/python
	$(INSTALL) -e .
	@$(COMPILE)
	@touch $@

.venv/dev.stamp: pyproject.toml | $(BIN)/python
	$(INSTALL) -e '.[dev]'
	@$(COMPILE)
	@touch $@ .venv/core.stamp

.venv/bench.stamp: pyproject.toml | $(BIN)/python
	$(INSTALL) -e '.[bench]'
	@touch $@ .venv/core.stamp
