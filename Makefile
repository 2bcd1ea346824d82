PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
EXTRAS := starlette,flask,redis,prometheus,otel,cli
# The tests cannot run on the floors of Django, SQLAlchemy or boto3, so the test group has theirs.
HELD := starlette flask redis prometheus otel cli aiohttp grpc openai anthropic

.PHONY: demo serve test test-quick test-lowest test-threads test-libraries lint docs bench scorecard bench-sharing load soak clean

demo: $(VENV)/demo.stamp  ## An outage with and without a breaker, in under a minute
	@$(BIN)/python -m examples.demo

serve: $(VENV)/demo.stamp  ## The demo shop on several workers, with its dashboard
	@$(BIN)/python -m examples.serve $(ARGS)

test: $(VENV)/test.stamp $(VENV)/instrumentors.stamp $(VENV)/old-anyio
	$(BIN)/python -m pytest -n 3 $(ARGS)

test-quick: $(VENV)/test.stamp $(VENV)/instrumentors.stamp  ## All but the tests that take real time or start servers
	$(BIN)/python -m pytest -n 2 -m "not slow" $(ARGS)

# The extras' floors are pinned first, so that a test dependency that would pull one up is an error.
# Litestar asks for a newer rich, but needs it only for its command, which no test runs.
test-lowest:  ## The tests, with the oldest direct dependencies that pyproject.toml allows
	$(PYTHON) -m venv --clear $(VENV)-lowest
	$(VENV)-lowest/bin/python -m pip install --quiet uv
	$(VENV)-lowest/bin/uv pip compile --quiet --python $(VENV)-lowest --resolution lowest-direct \
		$(addprefix --extra ,$(HELD)) --no-deps pyproject.toml --output-file $(VENV)-lowest/floors.txt
	grep '^rich==' $(VENV)-lowest/floors.txt > $(VENV)-lowest/overrides.txt
	$(VENV)-lowest/bin/uv pip install --quiet --python $(VENV)-lowest --resolution lowest-direct \
		--constraints $(VENV)-lowest/floors.txt --overrides $(VENV)-lowest/overrides.txt \
		--editable ".[$(EXTRAS)]" --group test
	$(VENV)-lowest/bin/uv pip install --quiet --python $(VENV)-lowest \
		--target $(VENV)-lowest/old-anyio --group old-anyio
	$(VENV)-lowest/bin/python -m pytest -n 2 -m "not instrumentors" $(ARGS)

test-threads: $(VENV)/core.stamp  ## The core's tests, for a free-threaded PYTHON
	$(BIN)/python -m pytest tests/core tests/registry $(ARGS)

# kafka-python leaves sockets open when it cannot connect, and gives no way to close them.
test-libraries:  ## The errors of libraries that are too heavy for `make test`
	@$(MAKE) --no-print-directory VENV=$(VENV)-libraries $(VENV)-libraries/libraries.stamp
	$(VENV)-libraries/bin/python -m pytest -W ignore::ResourceWarning tests/libraries $(ARGS)

lint: $(VENV)/test.stamp
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-logo --no-cache

# The pages link to files outside docs/, so the site is built from a copy that has those too.
docs: $(VENV)/docs.stamp  ## The manual as a site with a search, in site/. A broken link fails it
	rm -rf build/manual && mkdir -p build/manual
	cp -r README.md CHANGELOG.md docs examples benchmarks build/manual
	$(BIN)/mkdocs build --strict

bench: $(VENV)/bench.stamp  ## The cost of a call, beside the peers'
	@$(BIN)/python -m benchmarks.overhead $(ARGS)

scorecard: $(VENV)/bench.stamp  ## The default settings in simulated traffic, beside the peers'
	@$(BIN)/python -m benchmarks.scorecard $(ARGS)

bench-sharing: $(VENV)/bench.stamp  ## What sharing costs a call and a store
	@$(BIN)/python -m benchmarks.sharing $(ARGS)

load: $(VENV)/bench.stamp  ## The demo's outage at a fixed request rate
	@$(BIN)/python -m benchmarks.load $(ARGS)

soak: $(VENV)/bench.stamp  ## Flapping, cancellations, killed workers and Redis restarts
	@$(BIN)/python -m benchmarks.soak $(ARGS)

clean:
	rm -rf $(VENV)

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)
	$(BIN)/python -m pip install --quiet "pip>=25.1"

$(VENV)/old-anyio: | $(BIN)/python
	@$(BIN)/python -m pip install --quiet --no-warn-conflicts --target $@ --group old-anyio

.PRECIOUS: $(VENV)/%.stamp
$(VENV)/%.stamp: pyproject.toml | $(BIN)/python
	@echo "Installing the $* dependencies into $(VENV) ..."
	@$(BIN)/python -m pip install --quiet --editable ".[$(EXTRAS)]" --group $*
	@touch $@
