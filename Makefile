PYTHON ?= python3
BIN := .venv/bin
# Simulated GPUs, unless torch finds real ones.
GPUS = $$($(BIN)/python -c 'import torch; torch.cuda.is_available() or print("tests/fakecuda/run 4")')
PACKAGES := python -c 'import sysconfig; print(sysconfig.get_path("purelib"))'

.PHONY: install demo lint test test-launch test-faults test-gpu libraries test-libraries test-cluster
.PHONY: test-displays test-explaining test-manual test-recipes test-sharding test-services
.PHONY: oldest test-oldest chaos chaos-gpu bench

install: .venv/installed

.venv/installed: pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet -c constraints.txt -e '.[dev]'
	touch $@

demo: install
	$(BIN)/python examples/digits.py --workers 2

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

test: install
	$(BIN)/python -m pytest $(ARGS)

test-launch: install
	$(BIN)/python -m pytest tests/cluster tests/driver tests/tuning $(ARGS)

test-faults: install
	$(BIN)/python -m pytest tests/faults $(ARGS)

test-displays: install
	$(BIN)/python -m pytest tests/ui $(ARGS)

test-manual: install
	$(BIN)/python -m pytest tests/manual $(ARGS)

test-recipes: install
	$(BIN)/python -m pytest tests/recipes $(ARGS)

test-explaining: install
	$(BIN)/python -m pytest tests/explaining $(ARGS)

test-sharding: install
	$(BIN)/python -m pytest tests/sharding $(ARGS)

test-services: install
	$(BIN)/python -m pytest tests/storage tests/loggers $(ARGS)
	$(BIN)/python -m pytest tests/nodes $(ARGS)

oldest: .venv/oldest/installed

# It borrows from .venv whatever need not be older, torch above all.
.venv/oldest/installed: .venv/installed tests/oldest/requirements.txt
	$(PYTHON) -m venv --clear .venv/oldest
	echo "import site; site.addsitedir('$$($(BIN)/$(PACKAGES))')" > "$$(.venv/oldest/bin/$(PACKAGES))/rest.pth"
	.venv/oldest/bin/pip install --quiet --no-warn-conflicts -r tests/oldest/requirements.txt
	touch $@

test-oldest: oldest
	.venv/oldest/bin/python -m pytest tests/oldest $(ARGS)

test-gpu: install
	$(GPUS) $(BIN)/python -m pytest tests/test_gpu.py tests/gpu $(ARGS)

libraries: .venv/libraries .venv/resnet18/model.safetensors

# timm would bring torchvision, which the parts that are tested do without.
.venv/libraries: .venv/installed
	$(BIN)/pip install --quiet -c constraints.txt -e '.[libraries]'
	$(BIN)/pip install --quiet -c constraints.txt --no-deps timm
	touch $@

# The tests have no network, and a home folder of their own.
.venv/resnet18/model.safetensors: | .venv/libraries
	$(BIN)/python -c 'from huggingface_hub import hf_hub_download as download; \
	    download("timm/resnet18.a1_in1k", "$(@F)", local_dir="$(@D)")'

test-libraries: libraries
	$(BIN)/python -m pytest tests/libraries $(ARGS)

test-cluster: install
	$(BIN)/python -m pytest tests/hosts $(ARGS)

chaos: install
	$(BIN)/python benchmarks/chaos.py $(ARGS)

chaos-gpu: install
	$(GPUS) $(BIN)/python benchmarks/chaos.py --gpus --faults 50 --per-run 13 --stall-seconds 8 $(ARGS)

bench: install
	$(BIN)/pip install --quiet -c constraints.txt -e '.[bench]'
	$(BIN)/python benchmarks/steps.py --chart build/steps.svg $(ARGS)
