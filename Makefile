PYTHON ?= python3
BIN := .venv/bin
INSTALL := $(BIN)/python -m pip install --quiet -c constraints.txt
PYTEST := $(BIN)/python -m pytest -q -n auto --maxprocesses=8

.PHONY: demo test test-all lint

demo: .venv/installed
	$(BIN)/python prepare.py
	$(BIN)/python train.py config/demo.py
	$(BIN)/python sample.py --ckpt=out/demo --start="def " --num_samples=3 --max_new_tokens=120

test: .venv/installed-dev
	$(PYTEST)

# Also compiles every variant, downloads two models, builds the wheel, and runs llama.cpp and the README.
test-all: .venv/installed-dev
	$(PYTEST) -m "slow or not slow"

lint: .venv/installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

.venv/installed: requirements.txt constraints.txt
	test -x $(BIN)/python || $(PYTHON) -m venv .venv
	$(INSTALL) -r requirements.txt
	touch $@

.venv/installed-dev: .venv/installed requirements-dev.txt
	$(INSTALL) -r requirements-dev.txt
	touch $@
