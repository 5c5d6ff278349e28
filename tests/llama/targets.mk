# LLAMA_SERVER       a llama-server program
# LLAMA_MODEL        SmolLM2-135M-Instruct as GGUF
# LLAMA_TOOLS_MODEL  SmolLM2-1.7B-Instruct as GGUF; without it, the test of a real tool call is skipped
# LLAMA_SMALL_MODEL  SmolLM3-3B as GGUF, for bench-small
# LLAMA_TEMPLATE     a chat template that gives both models tool calls; without it, the tests with tools are skipped
# What is not set is built in .cache/llama. llama-server reads its own variables too, such as LLAMA_ARG_THREADS.
LLAMA_CACHE := .cache/llama
MAKE_GGUF := ../shared/tools/make_gguf.py
LLAMA_SERVER ?= $(LLAMA_CACHE)/env/bin/llama-server
LLAMA_MODEL ?= $(LLAMA_CACHE)/SmolLM2-135M-Instruct.gguf
LLAMA_SMALL_MODEL ?= $(LLAMA_CACHE)/SmolLM3-3B.gguf
LLAMA_TEMPLATE ?= $(wildcard ../shared/tools/smol_tools.jinja)
FACTS_MODEL := $(or $(LLAMA_TOOLS_MODEL),$(LLAMA_CACHE)/SmolLM2-1.7B-Instruct.gguf)
LLAMA_ENV = LLAMA_SERVER="$(LLAMA_SERVER)" LLAMA_TEMPLATE="$(LLAMA_TEMPLATE)"

.PHONY: test-llama bench-facts bench-small

test-llama: $(READY) $(filter $(LLAMA_CACHE)/%,$(LLAMA_SERVER) $(LLAMA_MODEL) $(LLAMA_TOOLS_MODEL))
	$(LLAMA_ENV) LLAMA_MODEL="$(LLAMA_MODEL)" $(BIN)/pytest -q -ra tests/llama $(ARGS)

bench-facts: $(READY) $(filter $(LLAMA_CACHE)/%,$(LLAMA_SERVER) $(FACTS_MODEL))
	@test -n "$(LLAMA_TEMPLATE)" || { echo "Set LLAMA_TEMPLATE to a chat template with tool calls." >&2; exit 1; }
	$(LLAMA_ENV) LLAMA_TOOLS_MODEL="$(FACTS_MODEL)" $(BIN)/python -m bench.facts $(ARGS)

bench-small: $(READY) $(filter $(LLAMA_CACHE)/%,$(LLAMA_SERVER) $(LLAMA_SMALL_MODEL))
	$(LLAMA_ENV) LLAMA_SMALL_MODEL="$(LLAMA_SMALL_MODEL)" $(BIN)/python -m bench.small $(ARGS)

$(LLAMA_CACHE)/env/bin/llama-server:
	@command -v micromamba >/dev/null || \
		{ echo "Set LLAMA_SERVER to a llama-server program, or install micromamba to have one set up." >&2; exit 1; }
	micromamba create -qy -p $(CURDIR)/$(LLAMA_CACHE)/env -c conda-forge 'llama.cpp=*=cpu*'

$(LLAMA_CACHE)/%.gguf: | $(READY)
	@test -f $(MAKE_GGUF) || \
		{ echo "Set the variable for $* to a GGUF file: see tests/llama/targets.mk." >&2; exit 1; }
	mkdir -p $(@D)
	$(BIN)/uv run -q --no-project $(MAKE_GGUF) HuggingFaceTB/$* $@.part $(if $(findstring 3B,$*),Q4_0)
	mv $@.part $@
