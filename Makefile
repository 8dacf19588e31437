PYTHON ?= python3
BIN := .venv/bin
INSTALLED := .venv/installed
SEAWEEDFS := .tools/seaweedfs
CONDA := $(shell command -v micromamba || command -v mamba || command -v conda)

.PHONY: install seaweedfs demo test test-all test-gpu bench-gpu lint format protos

install: $(INSTALLED)

$(INSTALLED): pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --constraint constraints.txt --editable ".[service,s3,tracing,heic,int8,nncf,olive,tensorrt-rtx,bench,dev]"
	touch $@

# The S3 server for the tests. Without it they skip, unless CI is set.
seaweedfs:
ifeq ($(CONDA),)
	@echo "SeaweedFS is not installed: that needs micromamba, mamba or conda"
else
	test -x $(SEAWEEDFS)/bin/weed || $(CONDA) create --yes --quiet --prefix "$$PWD/$(SEAWEEDFS)" \
		--override-channels --channel conda-forge seaweedfs=4.18
endif

demo: install
	$(BIN)/warmkiln demo

# Two files at a time, as many tests wait on one thread. Idle threads that spin would undo that.
test: lint seaweedfs
	OMP_WAIT_POLICY=passive $(BIN)/pytest --numprocesses 2 --dist loadfile -m "not slow"

# One file at a time: the slow tests fill two cores with builds, and time out if they share them.
test-all: lint seaweedfs
	$(BIN)/pytest

# These use the Python that has your CUDA build of torch, and the extras `cuda` and `dev`.
test-gpu:
	$(PYTHON) -c 'import torch; assert torch.cuda.is_available(), "torch sees no GPU"'
	$(PYTHON) -m pytest -m gpu

bench-gpu:
	$(PYTHON) benchmarks/gpu.py

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports
	$(BIN)/buf lint
	$(BIN)/python scripts/generate_protos.py --check

format: install
	$(BIN)/ruff check --fix-only .
	$(BIN)/ruff format .

protos: install
	$(BIN)/python scripts/generate_protos.py
