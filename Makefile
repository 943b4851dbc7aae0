PYTHON ?= python3
BIN := .venv/bin

.PHONY: install demo lint test test-launch test-faults libraries test-libraries test-cluster chaos bench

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
	$(BIN)/python -m pytest tests/driver tests/tuning $(ARGS)

test-faults: install
	$(BIN)/python -m pytest tests/faults $(ARGS)

libraries: .venv/libraries

# timm would bring torchvision, which the parts that are tested do without.
.venv/libraries: .venv/installed
	$(BIN)/pip install --quiet -c constraints.txt -e '.[libraries]'
	$(BIN)/pip install --quiet -c constraints.txt --no-deps timm
	touch $@

test-libraries: libraries
	$(BIN)/python -m pytest tests/libraries $(ARGS)

test-cluster: install
	$(BIN)/python -m pytest tests/hosts $(ARGS)

chaos: install
	$(BIN)/python benchmarks/chaos.py $(ARGS)

bench: install
	$(BIN)/pip install --quiet -c constraints.txt -e '.[bench]'
	$(BIN)/python benchmarks/steps.py --chart docs/steps.svg $(ARGS)
