.PHONY: test-postgres

# Needs PostgreSQL's server binaries: in PG_BIN, on the PATH, or under /usr/lib/postgresql. It also needs pgbouncer.
test-postgres: $(READY)
	$(BIN)/pytest -q tests/postgres
