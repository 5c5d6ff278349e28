LITELLM := .cache/litellm

.PHONY: test-litellm lock-litellm

# LiteLLM calls its maker's hosts, so it runs in a network namespace that has only loopback.
test-litellm: $(LITELLM)/.ready
	unshare $(if $(filter 0,$(shell id -u)),-n,-rn) \
		sh -c 'PATH="$$PATH:/usr/sbin:/sbin" ip link set lo up && exec "$$@"' - $(LITELLM)/bin/pytest -q tests/litellm $(ARGS)

# One resolution, so this fails if Transom's requirements come to conflict with LiteLLM's.
$(LITELLM)/.ready: tests/litellm/requirements.lock pyproject.toml | $(READY)
	$(BIN)/uv venv -q --clear -p $(BIN)/python $(@D)
	$(BIN)/uv pip install -q -p $(@D) -r tests/litellm/requirements.in -c $< -e .
	touch $@

lock-litellm: $(READY)
	$(BIN)/uv pip compile -q --universal --python-version 3.11 --no-header --no-annotate \
		tests/litellm/requirements.in pyproject.toml -o tests/litellm/requirements.lock
