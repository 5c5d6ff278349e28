.PHONY: test-embeddings serve-embeddings

# The model comes from Hugging Face on first use.
ONNX := .cache/onnx
EMBEDDINGS_ENV = PYTHONPATH=$(ONNX) HF_HUB_DISABLE_TELEMETRY=1

test-embeddings: $(ONNX)
	$(EMBEDDINGS_ENV) $(BIN)/pytest -q -s tests/embeddings $(ARGS)

# For `make bench-recall ARGS="--embeddings http://127.0.0.1:8082/v1"`.
serve-embeddings: $(ONNX)
	$(EMBEDDINGS_ENV) $(BIN)/python -m tests.embeddings.minilm 8082

$(ONNX): | $(READY)
	$(BIN)/uv pip install -q -p .venv --target $@ --no-deps onnxruntime
