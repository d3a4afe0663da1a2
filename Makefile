# Each target sets up what it needs in a virtual environment. To pick a Python: make PYTHON=python3.12
PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
INSTALL_OPTIONS := install --quiet --disable-pip-version-check --editable
INSTALL := $(BIN)/python -m pip $(INSTALL_OPTIONS)

.PHONY: agents bench bench-proxy console demo lint test test-litellm test-oldest-sdks torture

demo: $(VENV)/.has-core
	$(BIN)/haltledger --db demo.db demo

# The month is made afresh each time, so that it ends now.
console: $(VENV)/.has-console
	rm -f demo-month.db demo-month.db-shm demo-month.db-wal
	$(BIN)/haltledger --db demo-month.db demo --history
	$(BIN)/haltledger --db demo-month.db serve --open

# Tests often wait for a server or a timer, so four processes pay off even on two cores.
test: $(VENV)/.has-test
	$(BIN)/python -m pytest --numprocesses 4 --dist worksteal

# The tests of wrapped clients again, on the oldest SDKs that the extras allow.
test-oldest-sdks: $(VENV)/oldest-sdks/.has-test
	$(VENV)/oldest-sdks/bin/python -m pytest --numprocesses 2 tests/ledger/http

# LiteLLM calls out on its own, so it gets a network with only loopback. This needs Linux and `ip`.
LITELLM ?= 1.115.1
test-litellm: $(VENV)/litellm-$(LITELLM)/.has-test
	unshare --net --map-root-user sh -c \
	  'ip link set lo up && $(<D)/bin/python -m pytest tests/frameworks/test_litellm.py'

SEED ?= 1
SIZE ?= 300
torture: $(VENV)/.has-test
	$(BIN)/python -m tests.torture --seed $(SEED) --size $(SIZE)
	$(BIN)/python -m tests.torture --seed $(SEED) --size 40 --writers 3 --defects
	$(BIN)/python -m tests.torture.service --seed $(SEED)

# To pick some: make agents AGENT=codex SCENARIO="loop cost"
AGENTS_FOLDER ?= .agents
agents: $(VENV)/.has-exec
	$(BIN)/python -m tests.agents --folder "$(AGENTS_FOLDER)" $(AGENT:%=--agent %) $(SCENARIO:%=--scenario %)

bench: $(VENV)/.has-bench bench-proxy
	$(BIN)/python -m tests.benchmarks.steps
	$(BIN)/python -m tests.benchmarks.budget_fleet
	$(BIN)/python -m tests.benchmarks.tool_agent
	$(BIN)/python -m tests.benchmarks.reading
	$(BIN)/python -m tests.benchmarks.console

# LiteLLM's proxy gets a network with only loopback too.
LITELLM_PROXY ?= 1.108.22
LITELLM_VENV ?= $(VENV)/litellm-proxy-$(LITELLM_PROXY)
bench-proxy: $(VENV)/.has-bench $(LITELLM_VENV)/bin/litellm
	unshare --net --map-root-user sh -c \
	  'ip link set lo up && $(BIN)/python -m tests.benchmarks.proxy --litellm $(LITELLM_VENV)/bin/litellm'

lint: $(VENV)/.has-lint
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports

$(VENV)/.has-core: pyproject.toml | $(BIN)/pip
	$(INSTALL) .
	@touch $@

$(VENV)/.has-test: pyproject.toml | $(BIN)/pip
	$(INSTALL) '.[test]'
	@touch $@

$(VENV)/oldest-sdks/.has-test: pyproject.toml tests/oldest-sdks.txt | $(BIN)/pip
	$(BIN)/python -m venv --without-pip $(@D)
	$(BIN)/python -m pip --python $(@D) $(INSTALL_OPTIONS) '.[exec]' --no-compile \
	  --requirement tests/oldest-sdks.txt
	@touch $@

$(VENV)/litellm-$(LITELLM)/.has-test: pyproject.toml | $(BIN)/pip
	$(BIN)/python -m venv --without-pip $(@D)
	$(BIN)/python -m pip --python $(@D) $(INSTALL_OPTIONS) '.[anthropic,ollama]' --no-compile \
	  litellm==$(LITELLM) google-auth hypothesis pytest tenacity
	@touch $@

$(LITELLM_VENV)/bin/litellm: | $(BIN)/pip
	$(BIN)/python -m venv --without-pip $(LITELLM_VENV)
	$(BIN)/python -m pip --python $(LITELLM_VENV) install --quiet --disable-pip-version-check \
	  'litellm[proxy]==$(LITELLM_PROXY)'

$(VENV)/.has-exec: pyproject.toml | $(BIN)/pip
	$(INSTALL) '.[exec]'
	@touch $@

$(VENV)/.has-console: pyproject.toml | $(BIN)/pip
	$(INSTALL) '.[console]'
	@touch $@

$(VENV)/.has-bench: pyproject.toml | $(BIN)/pip
	$(INSTALL) '.[bench]'
	@touch $@

# mypy reads the types of the optional libraries, which the test extra brings.
$(VENV)/.has-lint: pyproject.toml | $(BIN)/pip
	$(INSTALL) '.[test,lint]'
	@touch $@

$(BIN)/pip:
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11))' 2>/dev/null || { \
	  echo "Haltledger needs Python 3.11 or later, and $(PYTHON) is older or missing." >&2; \
	  echo "Install one and name it, for example: make $(MAKECMDGOALS) PYTHON=python3.12" >&2; \
	  exit 1; }
	$(PYTHON) -m venv $(VENV)
