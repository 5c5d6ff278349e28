.PHONY: test-install docs

test-install: $(READY)
	$(BIN)/pytest -q tests/install

docs: $(READY)
	$(BIN)/python docs/generate.py
