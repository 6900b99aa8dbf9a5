# Each target sets up what it needs in .venv, from nothing but Python 3.11 or later.
PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
PIP := $(BIN)/python -W 'ignore:Editable installation' -m pip install --quiet --disable-pip-version-check

.PHONY: demo test test-large test-engines simulate chaos fuzz lint clean
.PHONY: bench bench-peers bench-training bench-engines bench-compose

demo: $(VENV)/has-core
	$(BIN)/shuffled demo

test: $(VENV)/has-test
	$(BIN)/pytest $(ARGS)

test-large: $(VENV)/has-test
	$(BIN)/pytest -m large -s $(ARGS)

# The engines probe outside addresses, so they run in a network namespace that has only loopback.
test-engines: $(VENV)/has-test $(VENV)/has-engines
	unshare -rn sh -c 'ip link set lo up && exec "$$@"' - $(BIN)/pytest tests/engines $(ARGS)

simulate: $(VENV)/has-test
	$(BIN)/python -m tests.simulation $(ARGS)

chaos: $(VENV)/has-test
	$(BIN)/python -m tests.chaos $(ARGS)

fuzz: $(VENV)/has-fuzz
	$(BIN)/python -m tests.fuzz $(ARGS)

lint: $(VENV)/has-lint
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

bench: $(VENV)/has-bench
	$(BIN)/python -m bench $(ARGS)

bench-peers: $(VENV)/has-bench-peers
	$(BIN)/python -m bench.peers $(ARGS)

bench-training: $(VENV)/has-bench-training
	$(BIN)/python -m bench.training $(ARGS)

bench-engines: $(VENV)/has-bench
	$(BIN)/python -m bench.engines $(ARGS)

bench-compose: $(VENV)/has-bench-compose
	$(BIN)/python -m bench.compose $(ARGS)

clean:
	rm -rf $(VENV) build dist *.egg-info shuffled/rows/kernels/*.so .hypothesis .*_cache

$(VENV)/has-core: pyproject.toml shuffled/rows/kernels/compiled.c
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "shuffled needs Python 3.11 or later: try make PYTHON=python3.11")'
	test -x $(BIN)/python || $(PYTHON) -m venv $(VENV)
	$(PIP) 'pip>=25.1'
	$(PIP) --editable .
	@touch $@

$(VENV)/has-engines: $(VENV)/has-core
	$(PIP) --editable '.[dask,ray,spark]'
	@touch $@

$(VENV)/has-%: $(VENV)/has-core
	$(PIP) --editable '.[arrow]' --group $*
	@touch $@
