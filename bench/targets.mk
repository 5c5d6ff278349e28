.PHONY: bench bench-peers bench-profiler bench-rollovers bench-recall bench-sessions

# `make bench ARGS="requests --sizes 1k --api chat --no-peers"` runs a part; `ARGS=--help` lists them.
bench: $(READY)
	@$(BIN)/python -m bench $(ARGS)

# Once they are installed, `make bench` includes them. Portkey's streams fail without its second pin.
bench-peers: $(READY)
	$(BIN)/uv venv -q --allow-existing -p $(BIN)/python .cache/peers/litellm
	$(BIN)/uv pip install -q --compile-bytecode -p .cache/peers/litellm 'litellm[proxy]==1.108.22'
	npm install --silent --ignore-scripts --no-audit --prefix .cache/peers/portkey \
		@portkey-ai/gateway@1.15.2 @hono/node-server@1.13.8

bench-profiler: $(READY)
	$(BIN)/uv pip install -q -p .venv --target .cache/py-spy py-spy

bench-rollovers: $(READY)
	@$(BIN)/python -m bench.rollovers $(ARGS)

# `make bench-recall ARGS="--locomo locomo10.zip --beam BEAM/chats/100K"`. Without them it reads only the conversations.
bench-recall: $(READY)
	@$(BIN)/python -m bench.evidence $(ARGS)

# `make bench-sessions ARGS=path/to/a/clone/of/entireio/cli`
bench-sessions: $(READY)
	@$(BIN)/python -m bench.sessions $(ARGS)
