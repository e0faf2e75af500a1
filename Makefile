BIN := .venv/bin
PINS := -c constraints.txt
DEVICE := auto
INSTALL := $(BIN)/python -m pip install $(PINS)
PYTEST := $(BIN)/python -m pytest -q -n auto --maxprocesses=8

# The version of a Python, or nothing if it is too old or does not run.
version = $(shell $(1) -c 'import sys; assert sys.version_info >= (3, 10); print(sys.version_info[:2])' 2>/dev/null)
VENV_VERSION := $(call version,$(BIN)/python)
PYTHON ?= $(if $(VENV_VERSION),$(BIN)/python,python3)

.PHONY: demo test test-all lint gpu-check

demo: .venv/installed
	$(BIN)/python prepare.py
	$(BIN)/python train.py --out_dir=out/two_minutes --budget_minutes=2 --variants=speedrun
	$(BIN)/python sample.py --ckpt=out/two_minutes --start="    def __init__(self" --num_samples=3 --max_new_tokens=80 --temperature=0.9

test: .venv/installed-dev
	$(PYTEST)

# Also compiles, downloads models, builds the wheel, and runs soaks, llama.cpp and the README.
test-all: .venv/installed-dev
	$(PYTEST) -m "slow or not slow"

lint: .venv/installed-dev
	$(BIN)/python -m ruff check .
	$(BIN)/python -m ruff format --check .
	$(BIN)/python -m mypy

# Installs nothing, so that it runs in whatever environment a GPU machine comes with.
gpu-check:
	$(PYTHON) -m bench.gpu_check --device=$(DEVICE)

# A .venv that is unusable, or not of the Python asked for, is made again whatever it says of itself.
ifneq ($(or $(VENV_VERSION),unusable),$(call version,$(PYTHON)))
.PHONY: .venv/installed
endif

.venv/installed: requirements.txt constraints.txt
	$(PYTHON) tools/set_up.py
	$(INSTALL) -r requirements.txt
	touch $@

.venv/installed-dev: .venv/installed requirements-dev.txt
	$(INSTALL) -r requirements-dev.txt
	touch $@
