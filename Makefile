PYTHON ?= $(shell command -v python3.11 || command -v python3)
BIN := .venv/bin
# No more at once than a small machine has cores, since one test of fifty calls can fill a core.
PYTEST := $(BIN)/pytest -n 2 --dist worksteal

.PHONY: demo voice test test-all lint bench chaos redis

# A call that survives a killed gateway and a killed worker. It needs no model.
demo: .venv/dev redis
	@$(BIN)/stayline demo

# The whole stack with real models, until Ctrl-C.
voice: .venv/dev-voice redis
	@$(BIN)/stayline dev --adapter voice

test: lint redis
	$(PYTEST) -m 'not download'

# The rest download models, peers' clients and packages. A model would take every core.
DOWNLOADS ?= download
test-all: test .venv/dev-voice
	OMP_NUM_THREADS=1 $(BIN)/pytest -n 2 --dist loadfile -m '$(DOWNLOADS)'

lint: .venv/dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# A thousand faults under live calls, and a check of what the callers saw. About 13 minutes.
chaos: .venv/dev redis
	$(BIN)/python -m tests.chaos

# About an hour.
bench: .venv/dev-voice redis
	@$(BIN)/pip install --quiet --disable-pip-version-check --editable '.[bench]'
	$(BIN)/python -m bench
	$(BIN)/python -m bench.silence
	$(BIN)/python -m bench.neighbours
	$(BIN)/python -m bench.voice

.venv/dev: pyproject.toml
	@$(PYTHON) -c 'import sys; sys.exit("Stayline needs Python 3.11 or later" if sys.version_info < (3, 11) else 0)'
	@echo "Installing Stayline into .venv"
	@$(PYTHON) -m venv .venv
	@$(BIN)/pip install --quiet --disable-pip-version-check --editable '.[dev]'
	@touch $@

.venv/dev-voice: .venv/dev
	@echo "Installing PyTorch, transformers and Piper into .venv"
	@$(BIN)/pip install --quiet --disable-pip-version-check --editable '.[dev,dev-voice]'
	@touch $@

redis:
	@deploy/install-redis.sh
