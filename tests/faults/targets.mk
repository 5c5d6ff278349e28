.PHONY: test-faults fuzz

test-faults: $(READY)
	$(BIN)/pytest -q tests/faults

FUZZ_SECONDS ?= 600
FUZZ_READERS ?= request stream error

fuzz: .cache/atheris/.ready
	for reader in $(FUZZ_READERS); do \
		PYTHONPATH=.cache/atheris $(BIN)/python -m tests.faults.fuzz $$reader -max_total_time=$(FUZZ_SECONDS) || exit; \
	done

.cache/atheris/.ready: $(READY)
	$(BIN)/uv pip install -q -p .venv --target .cache/atheris atheris==3.0.0
	touch $@
