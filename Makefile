PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin

.PHONY: demo test lint bench

demo: $(VENV)/.model
	$(BIN)/prefixattn demo

test: $(VENV)/.dev
	$(BIN)/pytest -n 2

lint: $(VENV)/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	@mkdir -p build/types/prefixattn
	@for marker in */py.typed; do ln -sfn ../../../$${marker%/*} build/types/prefixattn/$${marker%/*}; done
	MYPYPATH=build/types $(BIN)/mypy -p prefixattn

bench: $(VENV)/.dev
	$(BIN)/pytest bench

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

# One stamp per extra: .model, .dev.
$(VENV)/.%: pyproject.toml setup.py | $(BIN)/python
	$(BIN)/pip install --quiet --editable '.[$*]'
	@touch $@
