# ARGS goes to pytest or to the benchmark, as in `make test ARGS="-k resume"`.
# SUITE picks folders of tests/system, as in `make test-system SUITE=faults`.
.PHONY: install demo lint test test-system chaos bench

PYTHON ?= python3
BIN := .venv/bin
SUITES := $(or $(SUITE),$(sort $(patsubst tests/system/%/,%,$(dir $(wildcard tests/system/*/test_*.py)))))
# Simulated GPUs, unless torch finds real ones.
WITH_GPUS = $$($(BIN)/python -c 'import torch; torch.cuda.is_available() or print("tests/fakecuda/run 4")')
PACKAGES := python -c 'import sysconfig; print(sysconfig.get_path("purelib"))'
unexport PYTHONDONTWRITEBYTECODE # Else each process compiles the package again.

# What a suite needs besides .venv, and what runs it instead of .venv's Python.
NEEDS_gpu := .venv/libraries
NEEDS_libraries := .venv/libraries .venv/resnet18/model.safetensors .venv/smollm2/model.safetensors
NEEDS_lightning_modules := .venv/libraries
NEEDS_model_parallel := .venv/libraries
NEEDS_newest := .venv/newest/installed
NEEDS_oldest := .venv/oldest/installed .venv/libraries
PYTHON_gpu = $(WITH_GPUS) $(BIN)/python
PYTHON_newest := .venv/newest/bin/python
PYTHON_oldest := .venv/oldest/bin/python

install: .venv/installed $(foreach suite,$(SUITE),$(NEEDS_$(suite)))

demo: install
	$(BIN)/python examples/digits.py --workers 2

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# tests/unit and tests/integration, in two processes of which one starts Ray. ARGS=-n0 uses one.
test: install
	$(BIN)/python -m pytest -n 2 --dist loadgroup --no-loadscope-reorder $(ARGS)

# Each suite has a pytest of its own, since each sets Ray up differently.
# Among several suites, one in which ARGS picks no test (status 5) has not failed.
test-system: install $(foreach suite,$(SUITES),$(NEEDS_$(suite)))
	@failed=; $(foreach suite,$(SUITES), \
	    $(or $(PYTHON_$(suite)),$(BIN)/python) -m pytest tests/system/$(suite) $(ARGS) \
	    $(if $(word 2,$(SUITES)),|| [ $$? = 5 ]) || failed="$$failed $(suite)";) \
	[ -z "$$failed" ] || { echo "Failed:$$failed"; exit 1; }

# `make chaos ARGS=--gpus` trains on four GPUs.
chaos: install
	$(if $(filter --gpus,$(ARGS)),$(PYTHON_gpu),$(BIN)/python) benchmarks/chaos.py \
	    $(if $(filter --gpus,$(ARGS)),--faults 50 --per-run 10 --stall-seconds 8) $(ARGS)

bench: install
	$(BIN)/pip install --quiet -c constraints.txt -e '.[bench]'
	$(BIN)/python benchmarks/steps.py --chart build/steps.svg $(ARGS)

.venv/installed: pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet -c constraints.txt -e '.[dev]'
	touch $@

# timm would bring torchvision, which the parts that are tested do without.
.venv/libraries: .venv/installed
	$(BIN)/pip install --quiet -c constraints.txt -e '.[libraries]'
	$(BIN)/pip install --quiet -c constraints.txt --no-deps timm
	touch $@

# The tests have no network, and a home folder of their own.
.venv/resnet18/model.safetensors: | .venv/libraries
	$(BIN)/python -c 'from huggingface_hub import hf_hub_download as download; \
	    download("timm/resnet18.a1_in1k", "$(@F)", local_dir="$(@D)")'

.venv/smollm2/model.safetensors: | .venv/libraries
	$(BIN)/python -c 'from huggingface_hub import snapshot_download as download; \
	    download("HuggingFaceTB/SmolLM2-135M-Instruct", local_dir="$(@D)", \
	    allow_patterns=["*config.json", "*token*.json", "$(@F)"])'

# The environments `oldest` and `newest` borrow from .venv whatever their requirements leave open.
.venv/%/installed: .venv/installed tests/system/%/requirements.txt
	$(PYTHON) -m venv --clear $(@D)
	echo "import site; site.addsitedir('$$($(BIN)/$(PACKAGES))')" > "$$($(@D)/bin/$(PACKAGES))/rest.pth"
	$(@D)/bin/pip install --quiet --no-compile --no-warn-conflicts -r tests/system/$*/requirements.txt
	touch $@
