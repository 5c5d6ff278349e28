FLOORS := .cache/floors
FLOOR_TESTS ?= $(addprefix tests/test_,$(addsuffix .py,\
	cli cli_serve config copies dashboard discovery guards metrics promises sent_once store streams))

.PHONY: test-install test-floors docs

test-install: $(READY)
	$(BIN)/pytest -q tests/install --ignore tests/install/test_floors.py

# Translated routes need litellm 1.115, so here it is only tested that they refuse to start.
test-floors: $(FLOORS)/.ready
	$(FLOORS)/bin/pytest -q tests/install/test_floors.py $(FLOOR_TESTS) $(ARGS)

# The test tools have no floors, so they come second, at their newest, and leave what is installed as it is.
$(FLOORS)/.ready: pyproject.toml | $(READY)
	$(BIN)/uv venv -q --clear -p $(BIN)/python $(@D)
	$(BIN)/uv pip install -q --compile-bytecode -p $(@D) --resolution lowest-direct -r pyproject.toml
	$(BIN)/uv pip install -q -p $(@D) --group dev -e .
	touch $@

docs: $(READY)
	$(BIN)/python docs/generate.py
	$(BIN)/python -m docs.walkthrough
