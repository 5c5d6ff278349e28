# CHROMIUM     the browser; default: chromium on PATH
# SCREENSHOTS  a folder in which the tests leave their screenshots
.PHONY: demo test-browser

demo: $(READY)
	@$(BIN)/transom demo $(ARGS)

# Chromium calls its maker's hosts, so it runs in a network namespace that has only loopback.
test-browser: $(READY) .cache/browser/.ready
	PYTHONPATH=.cache/browser unshare $(if $(filter 0,$(shell id -u)),-n,-rn) \
		sh -c 'PATH="$$PATH:/usr/sbin:/sbin" ip link set lo up && exec "$$@"' - $(BIN)/pytest -q tests/browser $(ARGS)

.cache/browser/.ready: tests/browser/requirements.lock | $(READY)
	$(BIN)/uv pip install -q -p .venv --target $(@D) -r $<
	touch $@
