PYTHON ?= python3
BIN := .venv/bin
EXPORTS := .cache/exports-venv
OPTIMUM := .cache/optimum-packages
NODE := .cache/node-packages

# Each core has a worker, so threads that spin would only take turns from another test.
ONE_THREAD := OPENBLAS_NUM_THREADS=1 OMP_NUM_THREADS=1
IN_PARALLEL := --numprocesses auto --maxprocesses 8 --dist loadfile

# Many tests start the command, and each start would compile the package again.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo test test-exports install-exports lint

demo: .venv/.base
	$(BIN)/narrowgauge demo

test: .venv/.dev
	$(ONE_THREAD) $(BIN)/pytest $(IN_PARALLEL) -m "not exports"

# The tests that need PyTorch, Optimum or Node, which are too large to ask of everyone.
test-exports: install-exports
	$(ONE_THREAD) $(EXPORTS)/bin/python -m pytest $(IN_PARALLEL) -m exports

install-exports: $(EXPORTS)/.installed $(OPTIMUM)/.installed $(NODE)/.installed

lint: .venv/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

$(BIN)/pip:
	$(PYTHON) -m venv .venv

.venv/.base: pyproject.toml | $(BIN)/pip
	$(BIN)/pip install --quiet --editable .
	touch $@

.venv/.dev: pyproject.toml requirements-dev.txt | $(BIN)/pip
	$(BIN)/pip install --quiet --requirement requirements-dev.txt
	touch $@

# This environment imports from .venv too, but not the other way round.
$(EXPORTS)/.installed: tests/exports-requirements.txt .venv/.dev
	$(BIN)/python -m venv --clear --without-pip $(EXPORTS)
	$(BIN)/python scripts/share_packages.py $(EXPORTS)
	$(EXPORTS)/bin/python -m pip install --quiet --requirement $<
	touch $@

$(OPTIMUM)/.installed: tests/generative/optimum-requirements.txt | $(BIN)/pip
	$(BIN)/pip install --quiet --no-deps --upgrade --target $(OPTIMUM) --requirement $<
	touch $@

$(NODE)/.installed:
	npm install --silent --ignore-scripts --no-package-lock --prefix $(NODE) @huggingface/transformers@3
	touch $@
