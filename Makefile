PYTHON ?= python3
BIN := .venv/bin
INSTALLED := .venv/installed
CUDA_VENV := .venv-cuda
SEAWEEDFS := .tools/seaweedfs
DEPLOY_TOOLS := .tools/deploy
GRPCURL := .tools/grpcurl
NODE := clients/node
CONDA := $(shell command -v micromamba || command -v mamba || command -v conda)

.PHONY: install tools node demo test test-all test-cuda test-cuda-quick test-gpu bench-gpu gpu-report lint format protos

install: $(INSTALLED)

$(INSTALLED): pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --constraint constraints.txt --editable ".[service,http,s3,postgres,tracing,ray,heic,video,nncf,olive,tensorrt-rtx,bench,dev]"
	$(BIN)/python scripts/install_spandrel.py
	touch $@

# Programs for the tests. Without one, those that need it skip, unless CI is set.
ifeq ($(CONDA),)
from_conda = @echo "$(2) is not installed: that needs micromamba, mamba or conda"
else
from_conda = test -x $(1)/bin/$(2) || $(CONDA) create --yes --quiet --prefix "$$PWD/$(1)" \
	--override-channels --channel conda-forge $(3)
endif

tools:
	$(call from_conda,$(SEAWEEDFS),weed,seaweedfs=4.18)
	$(call from_conda,$(DEPLOY_TOOLS),kustomize,kustomize=5.8.1 docker-compose=5.5.1)
	$(call from_conda,$(GRPCURL),grpcurl,grpcurl=1.9.3)

# `npm ci` also compiles the TypeScript client, and checks its types.
node:
	if command -v npm >/dev/null; then cd $(NODE) && npm ci --no-audit --no-fund; fi

demo: install
	$(BIN)/warmkiln demo

# Three files at a time fill two cores, as many tests wait. The kernels' tests set their own threads.
# Without bytecode, each process that a test starts would compile the source again.
# In the order of their paths, so that the files with real builds do not come last.
test: lint tools
	OMP_NUM_THREADS=1 OMP_WAIT_POLICY=passive PYTHONDONTWRITEBYTECODE= $(BIN)/pytest --numprocesses 3 --dist loadfile --no-loadscope-reorder -m "not slow" --ignore tests/cuda

# One file at a time: the slow tests fill two cores with builds, and time out if they share them.
test-all: lint tools
	$(BIN)/pytest --ignore tests/cuda

# Only what a user installs. `===` leaves out a build of torch for the CPU, whose version has a suffix.
$(CUDA_VENV)/installed: pyproject.toml constraints.txt
	$(PYTHON) -m venv --clear $(CUDA_VENV)
	$(CUDA_VENV)/bin/pip install --quiet --no-compile --constraint constraints.txt --editable ".[inductor-cuda,video]" \
		"$$(sed -n 's/^torch==/torch===/p' constraints.txt)"
	touch $@

# The CUDA path on a driver whose kernels do nothing. It needs no GPU.
test-cuda test-cuda-quick: install $(CUDA_VENV)/installed
	PYTHONDONTWRITEBYTECODE= $(BIN)/pytest --numprocesses 2 --dist worksteal tests/cuda $(if $(findstring quick,$@),-m "not slow")

# Tests that share a build are one group, and the groups run side by side.
# These use the Python that has your CUDA build of torch, and the extras `cuda` and `dev`, and nvidia-ml-py.
test-gpu:
	$(PYTHON) -c 'import torch; assert torch.cuda.is_available(), "torch sees no GPU"'
	OMP_NUM_THREADS=1 $(PYTHON) -m pytest --numprocesses auto --maxprocesses 12 --dist loadgroup -m gpu

gpu-report:
	$(PYTHON) -m benchmarks.gpu_report

bench-gpu:
	$(PYTHON) -m warmkiln bench --device cuda --model random:sd15 --steps 20
	$(PYTHON) -m warmkiln bench --device cuda --model random:sdxl --steps 30
	$(PYTHON) -m warmkiln bench --device cuda --model random:klein --steps 4
	$(PYTHON) -m warmkiln bench --device cuda --model random:flux --steps 28

lint: install node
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
	if command -v npm >/dev/null; then cd $(NODE) && npm ci --ignore-scripts; fi
	$(BIN)/python scripts/generate_protos.py
