PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
SOURCES := $(sort $(shell find base bench cache cli integrations kernels model ops reference replay -name '*.py'))
PRETEND := $(BIN)/python tests/support/pretend_cuda
NO_SERVER := not vllm and not sglang
SLOW_ON_A_CARD := tests/ops/test_attention.py tests/integrations/test_step_plans.py tests/integrations/test_training.py
NO_CARD := cache/* replay/* kernels/test_cpu_* ops/test_cpu_*

.PHONY: demo test test-slow test-pretend lint bench gpu-report always

demo: $(VENV)/.model
	$(BIN)/prefixattn demo

test: $(VENV)/.dev
	$(BIN)/pytest -n 2

test-slow: $(VENV)/.dev
	$(BIN)/pytest -n 2 -m '(slow or sweep) and $(NO_SERVER)'

# All that would run on a card, as an H100. Then what differs on a card with no Hopper kernel, and on one with none.
test-pretend: $(VENV)/.dev
	$(PRETEND) 90 pytest -n 2 -m 'not (slow or sweep or compiler) and $(NO_SERVER)' $(NO_CARD:%=--ignore-glob='tests/%')
	$(PRETEND) 90 pytest -n 2 -m '(slow or sweep) and not compiler' $(SLOW_ON_A_CARD)
	$(PRETEND) 86 pytest -n 2 -m '(gpu or pretend) and not (slow or sweep) and $(NO_SERVER)'
	$(PRETEND) 86 pytest -n 2 tests/cli/test_verify.py tests/integrations/test_flash_attn.py
	$(PRETEND) 75 pytest tests/ops tests/integrations -k 'before_the_first_key or the_card_cannot_compute'

lint: $(VENV)/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy -p prefixattn

bench: $(VENV)/.dev
	$(BIN)/pytest bench

# It uses the Python that is there and installs nothing, so that it works offline.
gpu-report:
	$(PYTHON) tests/support/gpu_report.py $(ARGS)

# On an older Python, pip searches for minutes before it fails on something else.
$(BIN)/python:
	@$(PYTHON) -c 'import sys; assert sys.version_info >= (3, 11)' 2>/dev/null || \
		{ echo "transformers needs Python 3.11 or later. Name one, as in: make demo PYTHON=python3.12" >&2; exit 1; }
	$(PYTHON) -m venv $(VENV)

# A strict editable install is a tree of links, which editors and mypy can follow. A new file needs a new link.
$(VENV)/sources: always | $(BIN)/python
	@echo $(SOURCES) | cmp -s - $@ || echo $(SOURCES) > $@

$(VENV)/.model $(VENV)/.dev: $(VENV)/.%: pyproject.toml setup.py $(VENV)/sources
	$(BIN)/pip install --quiet --editable '.[$*]' --config-settings editable_mode=strict
	@touch $@
