PYTHON ?= python3
BIN := .venv/bin
READY := .venv/.ready

# The tests start hundreds of processes, and each would compile its imports again.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: serve test test-slow lock

serve: $(READY)
	$(BIN)/transom serve $(ARGS)

test: $(READY)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/pytest -q -n auto --dist worksteal -m "not slow"

test-slow: $(READY)
	$(BIN)/pytest -q -n auto -m slow

$(READY): pyproject.toml requirements.lock requirements-dev.lock
	$(PYTHON) -m venv .venv
	$(BIN)/pip install -q uv
	$(BIN)/uv pip install -q -p .venv -r requirements-dev.lock -e .
	touch $@

lock:
	$(BIN)/uv pip compile -q --universal --no-header --no-annotate pyproject.toml --extra otel -o requirements.lock
	$(BIN)/uv pip compile -q --universal --no-header --no-annotate pyproject.toml --extra otel --group dev -c requirements.lock -o requirements-dev.lock

# Each suite with needs of its own keeps its target beside it.
include $(wildcard tests/*/targets.mk bench/targets.mk)
