# Every target builds the environment that it needs, in .venv.
PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin

.PHONY: demo test test-families lint docs benchmark

$(VENV)/.ready: setup.py setup.cfg constraints.txt
	$(PYTHON) -m venv $(VENV)
	$(BIN)/python -m pip install --constraint constraints.txt --editable ".[test,quality]"
	touch $@

demo: $(VENV)/.ready
	$(BIN)/accelerate launch --use_kt --num_processes 1 --num_machines 1 --mixed_precision no --dynamo_backend no \
		examples/demo.py $(if $(DATA),--data "$(DATA)") $(ARGS)

test: $(VENV)/.ready
	$(BIN)/python -m pytest $(ARGS)

lint: $(VENV)/.ready
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
