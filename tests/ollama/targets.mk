# OLLAMA_PROGRAM  the ollama program
# OLLAMA_GGUF     SmolLM2-135M-Instruct as GGUF
# What is not set is built in .cache.
OLLAMA_CACHE := .cache/ollama
OLLAMA_PROGRAM ?= $(OLLAMA_CACHE)/env/bin/ollama
OLLAMA_GGUF ?= .cache/llama/SmolLM2-135M-Instruct.gguf
OLLAMA_NEEDS = $(READY) $(filter .cache/%,$(OLLAMA_PROGRAM) $(OLLAMA_GGUF))

# Ollama and its clients may call their makers' hosts, so they run in a network namespace that has only loopback.
OLLAMA_PYTEST = OLLAMA_PROGRAM="$(abspath $(OLLAMA_PROGRAM))" OLLAMA_GGUF="$(abspath $(OLLAMA_GGUF))" $(CLIENTS_PYTEST)

.PHONY: test-ollama test-ollama-open-webui lock-ollama

test-ollama: $(OLLAMA_NEEDS) $(OLLAMA_CACHE)/python/.ready
	$(OLLAMA_PYTEST) tests/ollama --ignore tests/ollama/test_open_webui.py $(ARGS)

test-ollama-open-webui: $(OLLAMA_NEEDS) $(CLIENTS)/open-webui/.ready
	$(OLLAMA_PYTEST) tests/ollama/test_open_webui.py $(ARGS)

$(OLLAMA_CACHE)/env/bin/ollama:
	@command -v micromamba >/dev/null || \
		{ echo "Set OLLAMA_PROGRAM to an ollama program, or install micromamba to have one set up." >&2; exit 1; }
	micromamba create -qy -p $(CURDIR)/$(OLLAMA_CACHE)/env -c conda-forge 'ollama=*=cpu*'

$(OLLAMA_CACHE)/python/.ready: tests/ollama/requirements.lock | $(READY)
	$(BIN)/uv venv -q --clear -p $(BIN)/python $(@D)
	$(BIN)/uv pip install -q --compile-bytecode -p $(@D) -r $<
	touch $@

lock-ollama: $(READY)
	$(BIN)/uv pip compile -q --universal --python-version 3.11 --no-header --no-annotate \
		tests/ollama/requirements.in -o tests/ollama/requirements.lock
