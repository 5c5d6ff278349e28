.PHONY: test-replays

test-replays: $(READY)
	$(BIN)/pytest -q -n 2 tests/replays $(ARGS)
