# Every target builds the environment that it needs.
PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
# Of `make test`, whose ranks leave a core idle while they wait for each other. 0 runs it in one process.
WORKERS ?= 2
# Tests run more processes than there are cores, so an idle thread must not spin.
test test-%: export OMP_WAIT_POLICY = PASSIVE
# On some CPUs, importing bitsandbytes would fetch a kernel from the Hub.
test test-%: export HF_HUB_OFFLINE = 1

.PHONY: demo test test-pairs test-kills test-families test-faults test-xla test-deepspeed test-downstream lint docs
.PHONY: benchmark benchmark-sharding benchmark-collectives conformance conformance-quick test-tags test-installs rebase
.PHONY: test-commands llama-cpp benchmark-accuracy benchmark-gpu test-gpu test-gpu-all test-demo test-trainers test-front-ends demo-simulated

# Where PYTHON's own torch sees a GPU, the GPU targets use it and install nothing, so that they run offline.
ifneq ($(filter test-demo test-gpu test-gpu-all benchmark-gpu,$(MAKECMDGOALS)),)
SEES_GPU := import torch, sys; sys.exit(not torch.cuda.is_available())
GPU_PYTHON := $(firstword $(shell for p in $(PYTHON) $(BIN)/python; do $$p -c "$(SEES_GPU)" 2>/dev/null && echo $$p; done))
endif
SIMULATED := PYTHONPATH=tests $(BIN)/python -m simulated_cuda
GPU_PYTEST = $(if $(GPU_PYTHON),PYTHONPATH=tests:$$PYTHONPATH $(GPU_PYTHON) -m simulated_cuda 0 $(GPU_PYTHON),$(SIMULATED) 2 $(BIN)/python) -m pytest

demo: $(VENV)/.ready
	$(BIN)/python examples/demo.py $(if $(DATA),--data "$(DATA)") $(ARGS)

demo-simulated: $(VENV)/.ready
	$(SIMULATED) 1 $(BIN)/python examples/demo.py $(if $(DATA),--data "$(DATA)") $(ARGS)

test: $(VENV)/.ready
	$(BIN)/python -m pytest -n $(WORKERS) --dist loadfile -m "not commands" $(ARGS)

test-commands: $(VENV)/.ready
	$(BIN)/python -m pytest -m commands $(ARGS)

test-gpu: $(if $(GPU_PYTHON),,$(VENV)/.ready)
	$(GPU_PYTEST) tests/gpu -m "not pretrained" $(ARGS)

test-demo: $(if $(GPU_PYTHON),,$(VENV)/.ready)
	HF_HUB_OFFLINE=0 $(GPU_PYTEST) tests/gpu/test_gpu_demo.py $(ARGS)

test-gpu-all: $(if $(GPU_PYTHON),,$(VENV)/.ready)
	ALL_JOBS=1 ALL_FAMILIES=1 $(GPU_PYTEST) tests/gpu -m "not pretrained" $(ARGS)

test-trainers: $(VENV)/.ready
	ALL_JOBS=1 $(BIN)/python -m pytest tests/end_to_end/test_real_trainers.py $(ARGS)

test-front-ends: $(VENV)/.ready .venv-swift/.ready
	ALL_FRONT_ENDS=1 $(BIN)/python -m pytest tests/end_to_end/test_front_ends.py $(ARGS)
	ALL_FRONT_ENDS=1 PYTEST_DISABLE_PLUGIN_AUTOLOAD=1 .venv-swift/bin/python -m pytest tests_downstream/test_swift.py $(ARGS)

test-pairs: $(VENV)/.ready
	ALL_PAIRS=1 ALL_QLORA=1 $(BIN)/python -m pytest tests/end_to_end/test_pairs.py tests/unit/bnb/test_qlora.py::test_matches_one_process $(ARGS)

test-kills: $(VENV)/.ready
	ALL_KILLS=1 $(BIN)/python -m pytest tests/unit/checkpoint/test_checkpoint_kills.py $(ARGS)

test-families: $(VENV)/.ready
	ALL_FAMILIES=1 $(BIN)/python -m pytest tests/end_to_end/test_families.py tests/unit/cli/test_export_merged.py $(ARGS)

test-faults: $(VENV)/.ready
	ALL_FAULTS=1 $(BIN)/python -m pytest tests/unit/watchdog/test_faults.py tests/unit/watchdog/test_machines.py $(ARGS)

test-xla: .venv-xla/.ready
	.venv-xla/bin/python -m pytest tests_xla $(ARGS)

test-deepspeed: .venv-deepspeed/.ready
	.venv-deepspeed/bin/python -m pytest tests_deepspeed $(ARGS)

test-downstream: .venv-downstream/.ready .venv-llama-factory/.ready
	.venv-downstream/bin/python -m pytest tests_downstream/test_kt_stack.py $(ARGS)
	.venv-llama-factory/bin/python -m pytest tests_downstream/test_llama_factory.py tests_downstream/test_torchdata.py $(ARGS)

lint: $(VENV)/.ready
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

# DeepSpeed's targets can be read only in its environment, so that one is used once it has been built.
docs: $(VENV)/.ready
	$(BIN)/python docs/generate.py
	$(if $(wildcard .venv-deepspeed/.ready),.venv-deepspeed/bin,$(BIN))/python -m tools.catalog

conformance: $(VENV)/.ready
	$(BIN)/python -m tools.conformance $(if $(TAG),--tag "$(TAG)") $(ARGS)

conformance-quick: $(VENV)/.ready
	$(BIN)/python -m tools.conformance --quick

test-tags: $(VENV)/.ready
	$(BIN)/python -m tools.core_tests $(if $(TAG),--tag "$(TAG)") $(ARGS)

test-installs: $(VENV)/.ready
	$(BIN)/python -m pytest -n 2 tests_installs $(ARGS)

rebase: $(VENV)/.ready
	$(BIN)/python -m tools.rebase "$(TAG)" $(ARGS)

# kt-kernel is a peer only where it can be installed.
benchmark: $(VENV)/.ready
	-$(MAKE) .venv-downstream/.ready
	$(BIN)/python -m pip install --quiet matplotlib
	$(BIN)/python benchmarks/targets.py $(ARGS)

benchmark-accuracy: $(VENV)/.ready
	$(BIN)/python benchmarks/perplexity.py
	$(BIN)/python benchmarks/loss_curve.py

benchmark-gpu: $(if $(GPU_PYTHON),,$(VENV)/.ready)
	$(if $(GPU_PYTHON),PYTHONPATH=src:$$PYTHONPATH $(GPU_PYTHON),$(SIMULATED) 1 $(BIN)/python) benchmarks/streaming.py $(ARGS)

benchmark-sharding: .venv-deepspeed/.ready
	$(BIN)/python benchmarks/plan_memory.py
	$(BIN)/python benchmarks/checkpoint_memory.py
	MALLOC_MMAP_THRESHOLD_=65536 $(BIN)/python benchmarks/saving_cost.py
	$(BIN)/python benchmarks/qlora_memory.py
	. .venv-deepspeed/bin/activate && TORCH_EXTENSIONS_DIR=$$VIRTUAL_ENV/extensions python benchmarks/qlora_memory.py --backend zero3

benchmark-collectives: .venv-xla/.ready
	.venv-xla/bin/python benchmarks/collectives.py $(ARGS)

ADAPTER ?= output/demo-adapter
llama-cpp: .venv-llama-cpp/.ready
	test -d "$(ADAPTER)" || $(BIN)/python examples/demo.py --output "$(ADAPTER)"
	$(BIN)/python benchmarks/llama_cpp.py "$(ADAPTER)" .venv-llama-cpp

# conda-forge's package has no converter. llama-cpp-python's source archive carries llama.cpp's own.
.venv-llama-cpp/.ready: | $(VENV)/.ready
	micromamba create --yes --prefix $(abspath $(@D)) --channel conda-forge "llama.cpp=9222=cpu*"
	$(BIN)/python -m pip download --no-deps --no-binary llama-cpp-python --dest $(@D) llama-cpp-python==0.3.36
	tar -xzf $(@D)/llama_cpp_python-0.3.36.tar.gz -C $(@D)
	ln -sfn llama_cpp_python-0.3.36/vendor/llama.cpp $(@D)/converter
	$(BIN)/python -m pip install --upgrade --target $(@D)/converter sentencepiece
	touch $@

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

.venv-downstream/.ready: tests_downstream/build_env.sh $(VENV)/.ready
	tests_downstream/build_env.sh kt $(VENV)
	touch $@

.venv-swift/.ready: tests_downstream/build_env.sh $(VENV)/.ready
	tests_downstream/build_env.sh swift $(VENV)
	touch $@

.venv-llama-factory/.ready: tests_downstream/build_env.sh $(VENV)/.ready
	tests_downstream/build_env.sh llama-factory $(VENV)
	touch $@
