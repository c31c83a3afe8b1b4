PYTHON ?= $(shell command -v python3.11 || command -v python3)
BIN := .venv/bin
PYTEST := $(BIN)/pytest
INSTALL ?= $(BIN)/pip install --quiet --disable-pip-version-check --no-compile

# The tests start hundreds of processes, which should not each compile the source.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo voice test test-all lint bench chaos redis

# A call that survives a killed gateway and a killed worker. It needs no model.
demo: .venv/dev redis
	@$(BIN)/stayline demo

# The whole stack with real models, until Ctrl-C.
voice: .venv/dev-voice redis
	@$(BIN)/stayline dev --adapter voice

# Most of these tests wait on timeouts, so two cores can run four at once.
test: lint redis
	$(PYTEST) -n 4 --dist worksteal -m 'not slow and not download'

# One slow test can fill a core. Without OMP_NUM_THREADS, one model would use every core.
DOWNLOADS ?= download
test-all: test
	$(PYTEST) -n 2 --dist worksteal -m slow
	@$(MAKE) --no-print-directory .venv/dev-voice
	OMP_NUM_THREADS=1 $(PYTEST) -n 4 --dist worksteal -m '$(DOWNLOADS)'

lint: .venv/dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports
	@if command -v npm >/dev/null; then $(MAKE) --no-print-directory lint-js; \
	else echo "npm is not installed, so the JavaScript was not checked"; fi

NODE_PEERS := tests/peers/node
.PHONY: lint-js
lint-js: $(NODE_PEERS)/node_modules/.package-lock.json
	npm --prefix $(NODE_PEERS) run --silent lint

$(NODE_PEERS)/node_modules/.package-lock.json: $(NODE_PEERS)/package-lock.json
	npm --prefix $(NODE_PEERS) ci --ignore-scripts --loglevel=error

# A thousand faults under live calls, and a check of what the callers saw. About 13 minutes.
chaos: .venv/dev redis
	$(BIN)/python -m tests.chaos

# Runs every benchmark, which takes about two hours.
bench: .venv/dev-voice redis
	@$(INSTALL) --editable '.[bench]'
	$(BIN)/python -m bench
	$(BIN)/python -m bench.silence
	$(BIN)/python -m bench.false_deaths
	$(BIN)/python -m bench.neighbours
	$(BIN)/python -m bench.voice
	$(BIN)/python -m bench.gpu
	$(BIN)/python -m bench.turns
	$(BIN)/python -m bench.bots
	$(BIN)/python -m bench.callers
	$(BIN)/python -m bench.webrtc

.venv/dev: pyproject.toml
	@$(PYTHON) -c 'import sys; sys.exit("Stayline needs Python 3.11 or later" if sys.version_info < (3, 11) else 0)'
	@echo "Installing Stayline into .venv"
	@$(PYTHON) -m venv .venv
	@$(INSTALL) --editable '.[dev]'
	@touch $@

.venv/dev-voice: .venv/dev
	@echo "Installing PyTorch, transformers and Piper into .venv"
	@$(INSTALL) --editable '.[dev,dev-voice]'
	@touch $@

redis:
	@deploy/install-redis.sh
