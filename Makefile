# Every target builds the environment that it needs.
PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin

.PHONY: demo test test-families test-xla test-deepspeed lint docs benchmark benchmark-collectives

demo: $(VENV)/.ready
	$(BIN)/python examples/demo.py $(if $(DATA),--data "$(DATA)") $(ARGS)

test: $(VENV)/.ready
	$(BIN)/python -m pytest $(ARGS)

test-families: $(VENV)/.ready
	ALL_FAMILIES=1 $(BIN)/python -m pytest tests/test_families.py $(ARGS)

test-xla: .venv-xla/.ready
	.venv-xla/bin/python -m pytest tests_xla $(ARGS)

test-deepspeed: .venv-deepspeed/.ready
	.venv-deepspeed/bin/python -m pytest tests_deepspeed $(ARGS)

lint: $(VENV)/.ready
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

docs: $(VENV)/.ready
	$(BIN)/python docs/generate.py

benchmark: $(VENV)/.ready
	$(BIN)/python benchmarks/step_time.py $(ARGS)
	$(BIN)/python benchmarks/loss_curve.py

benchmark-collectives: .venv-xla/.ready
	.venv-xla/bin/python benchmarks/collectives.py $(ARGS)

$(VENV)/.ready: setup.py setup.cfg constraints.txt
	$(PYTHON) -m venv $(VENV)
	$(BIN)/python -m pip install --constraint constraints.txt --editable ".[test,quality]"
	touch $@

.venv-xla/.ready: tests_xla/build_env.sh setup.py setup.cfg constraints.txt
	tests_xla/build_env.sh
	touch $@

.venv-deepspeed/.ready: tests_deepspeed/build_env.sh $(VENV)/.ready
	tests_deepspeed/build_env.sh $(BIN)/python
	touch $@
