CLIENTS := $(CURDIR)/.cache/clients
NODE ?= $(shell node -e 'if (parseInt(process.versions.node) >= 22) console.log(process.execPath)' 2>/dev/null)
CLIENTS_NODE = $(or $(NODE),$(CLIENTS)/node/bin/node)
CLIENTS_PATH = PATH="$(dir $(CLIENTS_NODE)):$$PATH"
NPM_FLAGS := --ignore-scripts --no-audit --no-fund --no-update-notifier --loglevel=error

.PHONY: test-clients test-open-webui test-sillytavern lock-clients clients-node

# Several clients call their makers' hosts, so all of it runs in a network namespace that has only loopback.
CLIENTS_PYTEST = unshare $(if $(filter 0,$(shell id -u)),-n,-rn) \
	sh -c 'PATH="$$PATH:/usr/sbin:/sbin" ip link set lo up && exec "$$@"' - $(BIN)/pytest -q

test-clients: $(READY) $(foreach name,python npm aider mini-swe-agent,$(CLIENTS)/$(name)/.ready)
	$(CLIENTS_PATH) $(CLIENTS_PYTEST) tests/clients \
		--ignore tests/clients/test_open_webui.py --ignore tests/clients/test_sillytavern.py $(ARGS)

test-open-webui: $(READY) $(CLIENTS)/open-webui/.ready
	$(CLIENTS_PYTEST) tests/clients/test_open_webui.py $(ARGS)

test-sillytavern: $(READY) $(CLIENTS)/sillytavern/.ready .cache/browser/.ready
	PYTHONPATH=.cache/browser $(CLIENTS_PATH) $(CLIENTS_PYTEST) tests/clients/test_sillytavern.py $(ARGS)

clients-node:
	@$(if $(NODE),:,test -x $(CLIENTS_NODE) || micromamba create -qy -p $(CLIENTS)/node -c conda-forge nodejs=22)

$(CLIENTS)/python/.ready: tests/clients/requirements.lock | $(READY)
	$(BIN)/uv venv -q --clear -p $(BIN)/python $(@D)
	$(BIN)/uv pip install -q --compile-bytecode -p $(@D) -r $<
	touch $@

# These pin versions that conflict, so each has an environment of its own.
$(CLIENTS)/%/.ready: tests/clients/%.lock | $(READY)
	$(BIN)/uv venv -q --clear -p $(BIN)/python $(@D)
	$(BIN)/uv pip install -q --compile-bytecode --no-deps -p $(@D) -r $<
	touch $@

$(CLIENTS)/npm/.ready: tests/clients/package.json tests/clients/package-lock.json
$(CLIENTS)/sillytavern/.ready: tests/clients/sillytavern/package.json tests/clients/sillytavern/package-lock.json
$(CLIENTS)/npm/.ready $(CLIENTS)/sillytavern/.ready: | clients-node
	mkdir -p $(@D) && cp $^ $(@D)
	cd $(@D) && $(CLIENTS_PATH) npm ci $(NPM_FLAGS)
	touch $@

# The locks hold versions and digests but no addresses, so they work with any mirror.
lock-npm = cd $1 && export $(CLIENTS_PATH) && \
	npm install $(NPM_FLAGS) $2 --package-lock-only --omit-lockfile-registry-resolved && \
	node -e 'const keep = (key, value) => ["funding", "deprecated"].includes(key) ? undefined : value;\
	fs.writeFileSync("package-lock.json", JSON.stringify(require("./package-lock.json"), keep, 2) + "\n")'

# SillyTavern loads its image codecs only from under its own folder, which a shallow install gives it.
lock-clients: $(READY) clients-node
	for name in $(basename $(wildcard tests/clients/*.in)); do \
		$(BIN)/uv pip compile -q --universal --python-version 3.11 --no-header --no-annotate \
			--excludes tests/clients/excluded.txt $$name.in -o $$name.lock || exit; \
	done
	$(call lock-npm,tests/clients)
	$(call lock-npm,tests/clients/sillytavern,--install-strategy=shallow)
