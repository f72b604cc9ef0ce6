PYTHON ?= python3
BIN := .venv/bin
INSTALL := $(BIN)/uv pip install --quiet --python $(BIN)/python -c constraints.txt
PIN := $(BIN)/uv pip compile --quiet --python $(BIN)/python --no-header --no-annotate \
	--all-extras pyproject.toml
QUICK := -q -n logical --maxprocesses 8 -m "not servers"

# The tests start hundreds of processes, each of which would compile its imports anew.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo test test-floors pin-floors test-servers lint bench chaos

demo: .venv/has-demo
	@$(BIN)/python examples/support/demo.py

test: .venv/has-dev
	$(BIN)/pytest $(QUICK)

test-floors: .venv-floors/has-dev
	.venv-floors/bin/pytest $(QUICK)

# First the oldest versions that pyproject.toml allows, then test tools that go with them.
pin-floors: | $(BIN)/uv
	$(PIN) --resolution lowest-direct >.venv/floors.txt
	$(PIN) --group dev -c .venv/floors.txt -o constraints-floors.txt

test-servers: .venv/has-servers
	$(BIN)/pytest -q -rsf -n 3 --dist loadfile -m servers

lint: .venv/has-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache

bench: .venv/has-bench
	$(BIN)/python -m benchmarks

chaos: .venv/has-dev
	PODWALL_FUZZ_ROUNDS=2000 $(BIN)/pytest -q --timeout 1200 tests/chaos tests/cli/test_bad_input.py
	PODWALL_TEST_ROWS=1000 $(BIN)/pytest -q tests/temporal/test_commands.py
	PODWALL_TEST_CONVERSATIONS=100 $(BIN)/pytest -qs tests/conformance/test_recordings.py
	$(BIN)/python -m tests.chaos

$(BIN)/uv:
	$(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --quiet --disable-pip-version-check -c constraints.txt uv

.venv/has-demo: pyproject.toml constraints.txt | $(BIN)/uv
	$(INSTALL) -e ".[mcp,console]"
	@touch $@

.venv/has-dev: pyproject.toml constraints.txt | $(BIN)/uv
	$(INSTALL) -e ".[all]" --group dev
	@touch $@

.venv/has-servers .venv/has-bench: .venv/has-%: .venv/has-dev
	$(INSTALL) -e ".[all]" --group $*
	@touch $@

.venv-floors/has-dev: pyproject.toml constraints-floors.txt | $(BIN)/uv
	$(BIN)/uv venv --quiet --clear --python $(BIN)/python .venv-floors
	$(BIN)/uv pip install --quiet --python .venv-floors/bin/python -c constraints-floors.txt \
		-e ".[all]" --group dev
	@touch $@
