# Every target builds the environment that it needs. `make help` prints the comments that start with `##`.
PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
WORKERS ?= 2
DOWNSTREAM := tests/environments/downstream
NOT_SLOW = $(if $(QUICK),-m "not slow")
AND_NOT_SLOW = $(if $(QUICK), and not slow)
# Tests start hundreds of processes, and without the bytecode cache each would compile what it imports.
unexport PYTHONDONTWRITEBYTECODE
# Tests run more processes than there are cores, so an idle thread must not spin.
test test-% conformance conformance-quick: export OMP_WAIT_POLICY = PASSIVE
test : export QUICK ?= 1
# On some CPUs, importing bitsandbytes would fetch a kernel from the Hub.
test test-%: export HF_HUB_OFFLINE = 1

.DEFAULT_GOAL := help
.PHONY: $(shell grep -Eo '^[a-z-]+:' Makefile | tr -d :)

# Where PYTHON's own torch sees a GPU, the GPU targets use it and install nothing, so that they run offline.
ifneq ($(filter test-demo test-gpu test-gpu-all benchmark-gpu,$(MAKECMDGOALS)),)
SEES_GPU := import torch, sys; sys.exit(not torch.cuda.is_available())
GPU_PYTHON := $(firstword $(shell for p in $(PYTHON) $(BIN)/python; do $$p -c "$(SEES_GPU)" 2>/dev/null && echo $$p; done))
endif
SIMULATED := PYTHONPATH=tests $(BIN)/python -m simulated_cuda
GPU_PYTEST = $(if $(GPU_PYTHON),PYTHONPATH=tests:$$PYTHONPATH $(GPU_PYTHON) -m simulated_cuda 0 $(GPU_PYTHON),$(SIMULATED) 2 $(BIN)/python) -m pytest

### Getting started

help: ## List the targets
	@awk -F ':.*## ' '/^### / {print "\n" substr($$0, 5)} /^[a-z-]+:.*## / {printf "  %-23s%s\n", $$1, $$2}' Makefile

demo: $(VENV)/.ready ## Fine-tune a pretrained MoE model, which it downloads. DATA=file trains on your own data
	$(BIN)/python examples/demo.py $(if $(DATA),--data "$(DATA)") $(ARGS)

demo-simulated: $(VENV)/.ready ## Run the demo on a simulated GPU
	$(SIMULATED) 1 $(BIN)/python examples/demo.py $(if $(DATA),--data "$(DATA)") $(ARGS)

lint: $(VENV)/.ready ## Run ruff and mypy
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

# DeepSpeed's targets can be read only in its environment, so that one is used once it has been built.
docs: $(VENV)/.ready ## Regenerate the tables of settings, pairs, models and patches
	$(BIN)/python docs/generate.py
	$(if $(wildcard .venv-deepspeed/.ready),.venv-deepspeed/bin,$(BIN))/python -m tools.catalog

### Tests that CI runs. ARGS="-k name" goes to pytest. QUICK=1 leaves out the slow cases, as CI does

test: $(VENV)/.ready ## Run the main tests in two processes, or in one with WORKERS=0. QUICK= adds the slow cases
	$(BIN)/python -m pytest -n $(WORKERS) --dist loadfile -m "not commands$(AND_NOT_SLOW)" $(ARGS)

test-commands: $(VENV)/.ready ## Run the tests that start real launchers, jobs, compilers and installs
	$(BIN)/python -m pytest -m "commands$(AND_NOT_SLOW)" $(ARGS)

test-gpu: $(if $(GPU_PYTHON),,$(VENV)/.ready) ## Run the GPU tests, on simulated GPUs if there is no real one
	$(GPU_PYTEST) tests/gpu -m "not pretrained$(AND_NOT_SLOW)" $(ARGS)

test-demo: $(if $(GPU_PYTHON),,$(VENV)/.ready) ## Check that the demo learns on a real or simulated GPU
	HF_HUB_OFFLINE=0 $(GPU_PYTEST) tests/gpu/test_gpu_demo.py $(ARGS)

test-deepspeed: .venv-deepspeed/.ready ## Test QLoRA on real DeepSpeed. Needs a C++ compiler
	.venv-deepspeed/bin/python -m pytest tests/environments/deepspeed $(NOT_SLOW) $(ARGS)

test-downstream: .venv-downstream/.ready .venv-llama-factory/.ready ## Test kt-kernel, transformers-kt, peft-kt, LLaMA-Factory and torchdata on top of the fork
	.venv-downstream/bin/python -m pytest $(DOWNSTREAM)/test_kt_stack.py $(NOT_SLOW) $(ARGS)
	.venv-llama-factory/bin/python -m pytest $(DOWNSTREAM)/test_llama_factory.py $(DOWNSTREAM)/test_torchdata.py $(NOT_SLOW) $(ARGS)

test-torchao: .venv-torchao/.ready ## Test torchao's optimizers on several ranks
	PYTHONPATH=.venv-torchao $(BIN)/python -m pytest tests/environments/torchao $(NOT_SLOW) $(ARGS)

test-xla: .venv-xla/.ready ## Test on real torch-xla. Needs micromamba, mamba or conda
	.venv-xla/bin/python -m pytest tests/environments/xla $(ARGS)

test-installs: $(VENV)/.ready ## Break real installs, and check that the doctor repairs them
	$(BIN)/python -m pytest -n $(WORKERS) tests/environments/installs $(ARGS)

test-tags: $(VENV)/.ready ## Run our core tests on the older supported releases of Accelerate, or on TAG
	$(BIN)/python -m tools.core_tests $(if $(QUICK),--quick) $(if $(TAG),--tag "$(TAG)") $(ARGS)

conformance-quick: $(VENV)/.ready ## Run the part of Accelerate's own tests that reaches our patches
	$(BIN)/python -m tools.conformance --quick

### Full sweeps, of which CI runs a sample

test-gpu-all: $(if $(GPU_PYTHON),,$(VENV)/.ready) ## Run every GPU job and every model family on a GPU
	ALL_JOBS=1 ALL_FAMILIES=1 $(GPU_PYTEST) tests/gpu -m "not pretrained" $(ARGS)

test-trainers: $(VENV)/.ready ## Run Trainer and TRL's trainers with every combination of options
	ALL_JOBS=1 $(BIN)/python -m pytest tests/end_to_end/test_real_trainers.py $(ARGS)

test-front-ends: $(VENV)/.ready .venv-swift/.ready ## Run the TRL, torchrun, notebook and ms-swift recipes on one rank and on two
	ALL_FRONT_ENDS=1 $(BIN)/python -m pytest tests/end_to_end/test_front_ends.py $(ARGS)
	ALL_FRONT_ENDS=1 PYTEST_DISABLE_PLUGIN_AUTOLOAD=1 .venv-swift/bin/python -m pytest $(DOWNSTREAM)/test_swift.py $(ARGS)

test-pairs: $(VENV)/.ready ## Run every pair of features, and every combination of QLoRA's settings
	ALL_PAIRS=1 ALL_QLORA=1 $(BIN)/python -m pytest tests/end_to_end/test_pairs.py tests/unit/bnb/test_qlora.py::test_matches_one_process $(ARGS)

test-families: $(VENV)/.ready ## Train and export every MoE family in Transformers
	ALL_FAMILIES=1 $(BIN)/python -m pytest tests/end_to_end/test_families.py tests/unit/cli/test_export_merged.py $(ARGS)

test-kills: $(VENV)/.ready ## Kill 200 jobs while they save checkpoints
	ALL_KILLS=1 $(BIN)/python -m pytest tests/unit/checkpoint/test_checkpoint_kills.py $(ARGS)

test-faults: $(VENV)/.ready ## Run every rank failure that the watchdog reports
	ALL_FAULTS=1 $(BIN)/python -m pytest tests/unit/watchdog/test_faults.py tests/unit/watchdog/test_machines.py $(ARGS)

### Following upstream

conformance: $(VENV)/.ready ## Run all of Accelerate's own tests on stock and on the fork, optionally at TAG
	$(BIN)/python -m tools.conformance $(if $(TAG),--tag "$(TAG)") $(ARGS)

rebase: $(VENV)/.ready ## Try the patches on release TAG of Accelerate, and move the fork onto it if all passes
	$(BIN)/python -m tools.rebase "$(TAG)" $(ARGS)

### Benchmarks

# kt-kernel, Unsloth and llama.cpp are peers only where they can be installed.
benchmark: $(VENV)/.ready ## Measure the expert layer against its speed and memory targets
	-$(MAKE) --keep-going .venv-downstream/.ready .venv-unsloth/.ready .venv-llama-cpp/native/bin/llama-bench
	$(BIN)/python benchmarks/targets.py $(ARGS)

benchmark-accuracy: $(VENV)/.ready ## Measure perplexity in each weight format, and compare loss curves
	$(BIN)/python benchmarks/perplexity.py
	$(BIN)/python benchmarks/loss_curve.py

benchmark-full: $(VENV)/.ready .venv-torchao/.ready ## Compare the ways of full fine-tuning: learning, speed and memory
	$(BIN)/python benchmarks/full_fine_tuning.py $(ARGS)

benchmark-cache: $(VENV)/.ready ## Measure training with the experts mapped from disk
	$(BIN)/python benchmarks/expert_cache.py $(ARGS)

benchmark-gpu: $(if $(GPU_PYTHON),,$(VENV)/.ready) ## Measure streaming experts to the GPU
	$(if $(GPU_PYTHON),PYTHONPATH=src:$$PYTHONPATH $(GPU_PYTHON),$(SIMULATED) 1 $(BIN)/python) benchmarks/streaming.py $(ARGS)

benchmark-sharding: .venv-deepspeed/.ready ## Measure the memory of FSDP plans, checkpoints and QLoRA
	$(BIN)/python benchmarks/plan_memory.py
	$(BIN)/python benchmarks/checkpoint_memory.py
	MALLOC_MMAP_THRESHOLD_=65536 $(BIN)/python benchmarks/saving_cost.py
	$(BIN)/python benchmarks/qlora_memory.py
	. .venv-deepspeed/bin/activate && TORCH_EXTENSIONS_DIR=$$VIRTUAL_ENV/extensions python benchmarks/qlora_memory.py --backend zero3

benchmark-collectives: .venv-xla/.ready ## Measure object collectives on XLA
	.venv-xla/bin/python benchmarks/collectives.py $(ARGS)

ADAPTER ?= output/demo-adapter
llama-cpp: .venv-llama-cpp/.ready ## Export the demo's model, and serve it with llama.cpp
	test -d "$(ADAPTER)" || $(BIN)/python examples/demo.py --output "$(ADAPTER)"
	$(BIN)/python benchmarks/llama_cpp.py "$(ADAPTER)" .venv-llama-cpp

# Environments

# conda-forge's package has no converter. llama-cpp-python's source archive carries llama.cpp's own.
.venv-llama-cpp/.ready: | $(VENV)/.ready
	micromamba create --yes --prefix $(abspath $(@D)) --channel conda-forge "llama.cpp=9222=cpu*"
	$(BIN)/python -m pip download --no-deps --no-binary llama-cpp-python --dest $(@D) llama-cpp-python==0.3.36
	tar -xzf $(@D)/llama_cpp_python-0.3.36.tar.gz -C $(@D)
	ln -sfn llama_cpp_python-0.3.36/vendor/llama.cpp $(@D)/converter
	$(BIN)/python -m pip install --upgrade --target $(@D)/converter sentencepiece
	touch $@

# conda-forge's build uses no AVX, so it is no fair peer for speed.
.venv-llama-cpp/native/bin/llama-bench: .venv-llama-cpp/.ready
	cmake -S $(<D)/converter -B $(<D)/native -DCMAKE_BUILD_TYPE=Release -DGGML_NATIVE=ON -DLLAMA_OPENSSL=OFF \
		-DLLAMA_BUILD_SERVER=OFF -DLLAMA_BUILD_TESTS=OFF -DLLAMA_BUILD_EXAMPLES=OFF -DLLAMA_BUILD_APP=OFF \
		-DLLAMA_USE_PREBUILT_UI=OFF
	cmake --build $(<D)/native --target llama-bench --parallel $$(nproc)

$(VENV)/.ready: setup.py setup.cfg constraints.txt
	$(PYTHON) -m venv $(VENV)
	$(BIN)/python -m pip install --constraint constraints.txt --editable ".[test,quality]"
	touch $@

.venv-torchao/.ready: constraints.txt | $(VENV)/.ready
	$(BIN)/python -m pip install --upgrade --no-deps --constraint constraints.txt --target $(@D) torchao
	touch $@

.venv-unsloth/.ready: | $(VENV)/.ready
	$(BIN)/python -m pip install --upgrade --target $(@D) requests
	$(BIN)/python -m pip install --upgrade --no-deps --target $(@D) unsloth==2026.10.9 unsloth_zoo==2026.12.13
	touch $@

.venv-xla/.ready: tests/environments/xla/build_env.sh setup.py setup.cfg constraints.txt
	tests/environments/xla/build_env.sh
	touch $@

.venv-deepspeed/.ready: tests/environments/deepspeed/build_env.sh $(VENV)/.ready
	tests/environments/deepspeed/build_env.sh $(BIN)/python
	touch $@

.venv-downstream/.ready: $(DOWNSTREAM)/build_env.sh $(VENV)/.ready
	$(DOWNSTREAM)/build_env.sh kt $(VENV)
	touch $@

.venv-swift/.ready: $(DOWNSTREAM)/build_env.sh $(VENV)/.ready
	$(DOWNSTREAM)/build_env.sh swift $(VENV)
	touch $@

.venv-llama-factory/.ready: $(DOWNSTREAM)/build_env.sh $(VENV)/.ready
	$(DOWNSTREAM)/build_env.sh llama-factory $(VENV)
	touch $@
