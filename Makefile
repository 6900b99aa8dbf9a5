# Each target sets up what it needs in .venv, from nothing but Python 3.11 or later.
PYTHON ?= python3
VENV ?= .venv
JOBS ?= 4
BIN := $(VENV)/bin
PIP := $(BIN)/python -W 'ignore:Editable installation' -m pip install --quiet --disable-pip-version-check
# The engines probe outside addresses, so they run in a network namespace that has only loopback.
ISOLATED := unshare -rn sh -c 'ip link set lo up && exec "$$@"' -
QUICK := --ignore tests/compat --ignore tests/kubernetes --ignore tests/test_harnesses.py
PROGRAMS := tests/test_docs.py tests/test_typing.py tests/client/test_edit_loop.py
OLDEST ?= $(VENV)/oldest
OLDEST_PARTS := core torch spark dask ray

.PHONY: demo test test-compat test-large test-engines test-oldest $(OLDEST_PARTS:%=test-oldest-%)
.PHONY: test-programs test-standby test-harnesses test-s3 test-monitoring test-examples test-kubernetes
.PHONY: simulate chaos chaos-standby soak fuzz
.PHONY: lint generate docs wheel clean
.PHONY: bench bench-breadth bench-links bench-peers bench-training bench-weights bench-rollouts bench-engines bench-compose

demo: $(VENV)/has-core
	$(BIN)/shuffled demo

# The tests mostly wait, so more of them run at once than there are cores.
test: $(VENV)/has-test
	@$(BIN)/python -m compileall -q shuffled tests/*.py  # once, and not in each of the processes that they start
	$(BIN)/pytest --numprocesses $(JOBS) --dist worksteal $(QUICK) $(addprefix --ignore ,$(PROGRAMS) tests/standby) $(ARGS)

test-programs: $(VENV)/has-test
	$(BIN)/pytest --numprocesses $(JOBS) --dist worksteal $(PROGRAMS) $(ARGS)

test-standby: $(VENV)/has-test
	$(BIN)/pytest --numprocesses 2 --dist loadfile tests/standby $(ARGS)

test-harnesses: $(VENV)/has-test
	$(BIN)/pytest tests/test_harnesses.py $(ARGS)

test-compat: $(VENV)/has-test
	$(BIN)/pytest --numprocesses 2 --dist loadfile tests/compat $(ARGS)

test-large: $(VENV)/has-test
	$(BIN)/pytest -m large -s $(ARGS)

test-engines: $(VENV)/has-test $(VENV)/has-engines
	$(ISOLATED) $(BIN)/pytest tests/engines --ignore tests/engines/torch $(ARGS)

# Each part has an environment of its own, with the oldest releases that pyproject.toml allows.
test-oldest: $(OLDEST_PARTS:%=test-oldest-%)

$(OLDEST_PARTS:%=test-oldest-%): test-oldest-%: $(VENV)/has-core $(OLDEST)/%/has-floors
	PYTHONPATH="$(CURDIR)" $(RUNNER) $(OLDEST)/$*/bin/python -m pytest $(TESTS) $(ARGS)

test-oldest-spark test-oldest-dask test-oldest-ray: RUNNER = $(ISOLATED)
test-oldest-core: TESTS = --numprocesses $(JOBS) --dist worksteal $(QUICK)
test-oldest-torch: TESTS = --numprocesses $(JOBS) --dist worksteal tests/engines/torch tests/cluster
test-oldest-spark: TESTS = tests/engines/test_spark.py
test-oldest-dask: TESTS = tests/engines/dask
test-oldest-ray: TESTS = tests/engines/test_ray.py

# The clients of S3, GCS and Hugging Face also probe outside addresses, as for credentials.
test-s3: $(addprefix $(VENV)/has-,test s3 clouds)
	$(ISOLATED) $(BIN)/pytest tests/file_job/test_s3.py tests/loader/test_s3.py tests/sources/test_clouds.py $(ARGS)

# Chromium abandons a page whenever an interface comes or goes, as it does with each container.
test-monitoring: $(VENV)/has-test
	$(ISOLATED) $(BIN)/pytest tests/monitoring $(ARGS)

# The tokenizer is downloaded first, as nothing can be reached from the namespace.
test-examples: $(addprefix $(VENV)/has-,test s3 examples trainers)
	$(BIN)/python -m tests.examples.support
	HF_HUB_OFFLINE=1 $(ISOLATED) $(BIN)/pytest tests/examples $(ARGS)

# The tests start a cluster whose network has no link to the machine's, or use TEST_KUBECONFIG.
test-kubernetes: $(VENV)/has-test
	PATH="$(abspath $(BIN)):$$PATH" $(BIN)/pytest tests/kubernetes $(ARGS)

simulate: $(VENV)/has-test
	$(BIN)/python -m tests.simulation $(ARGS)

chaos: $(VENV)/has-test
	$(BIN)/python -m tests.chaos $(ARGS)

chaos-standby: $(VENV)/has-test
	$(BIN)/python -m tests.chaos.standby $(ARGS)

soak: $(VENV)/has-test
	$(BIN)/python -m tests.chaos.soak $(ARGS)

fuzz: $(VENV)/has-fuzz
	$(BIN)/python -m tests.fuzz $(ARGS)

lint: $(VENV)/has-lint
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports
	$(BIN)/python -m tools.generate_blocking --check

generate: $(VENV)/has-lint
	$(BIN)/python -m tools.generate_blocking
	PATH="$(abspath $(BIN)):$$PATH" $(BIN)/python -m tools.generate_manifests

docs: $(VENV)/has-docs
	PATH="$(abspath $(BIN)):$$PATH" NO_MKDOCS_2_WARNING=1 mkdocs build --strict

# The wheel is built from the sdist, so both are in dist/ afterwards, and no stale file gets in.
wheel: $(VENV)/has-wheel
	$(BIN)/python -m build $(ARGS)

bench: $(VENV)/has-bench $(VENV)/has-test
	$(BIN)/python -m bench $(ARGS)

# The cases on S3 need SeaweedFS's `weed` on the PATH, which .ci/install-s3 installs.
bench-breadth: $(VENV)/has-bench-breadth
	$(BIN)/python -m bench.breadth $(ARGS)

bench-links: $(VENV)/has-bench
	$(BIN)/python -m bench.links $(ARGS)

bench-peers: $(VENV)/has-bench-peers
	$(BIN)/python -m bench.peers $(ARGS)

bench-training: $(VENV)/has-bench-training
	$(BIN)/python -m bench.training $(ARGS)

bench-weights: $(VENV)/has-bench-training
	$(BIN)/python -m bench.weights $(ARGS)

# Mooncake Store also needs Debian's package libibverbs1.
bench-rollouts: $(VENV)/has-bench-rollouts
	$(BIN)/python -m bench.rollouts $(ARGS)

bench-engines: $(VENV)/has-bench
	$(BIN)/python -m bench.engines $(ARGS)

bench-compose: $(VENV)/has-bench-compose
	$(BIN)/python -m bench.compose $(ARGS)

clean:
	rm -rf $(VENV) build dist site *.egg-info shuffled/rows/kernels/*.so .hypothesis .*_cache

$(VENV)/has-core: pyproject.toml setup.py $(wildcard $(addprefix shuffled/rows/kernels/*.,py pxd))
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "shuffled needs Python 3.11 or later: try make PYTHON=python3.11")'
	test -x $(BIN)/python || $(PYTHON) -m venv $(VENV)
	$(PIP) 'pip>=25.1'
	$(PIP) --editable .
	@touch $@

# These name the package that is installed already, so that its kernels are not compiled again.
$(VENV)/has-engines: $(VENV)/has-core
	$(PIP) 'shuffled[dask,ray,spark]'
	@touch $@

$(VENV)/has-s3: $(VENV)/has-core
	$(PIP) 'shuffled[s3]'
	@touch $@

$(VENV)/has-%: $(VENV)/has-core
	$(PIP) 'shuffled[arrow]' --group $*
	@touch $@

# The oldest Ray does not work with pandas 3.
$(OLDEST)/%/has-floors: pyproject.toml | $(OLDEST)/%/bin/python
	$(PYTHON) -m tools.floors arrow $(filter-out core,$*) | sed 's/^torch==.*/&.*/' > $@.txt
	$(@D)/bin/python -m pip install --quiet --disable-pip-version-check 'pip>=25.1'
	$(@D)/bin/python -m pip install --quiet --disable-pip-version-check --no-compile \
		--requirement $@.txt --group test $(if $(filter torch,$*),--group examples --group trainers) \
		$(if $(filter ray,$*),'pandas<3')
	@touch $@

.PRECIOUS: $(OLDEST)/%/bin/python
$(OLDEST)/%/bin/python:
	$(PYTHON) -m venv $(OLDEST)/$*

# conda-forge's torch is built for the CPU alone, and a tenth the size of the default one.
$(OLDEST)/torch/bin/python:
	micromamba create --quiet --yes --prefix $(abspath $(OLDEST))/torch --channel conda-forge 'python>=3.11' pip \
		"$$($(PYTHON) -m tools.floors torch | sed -n 's/^torch==/pytorch-cpu==/p')"
