# Every target does its own set-up. Tools and images are kept in FINETUNE_CACHE, Python packages in .venv.
XDG_CACHE_HOME ?= $(HOME)/.cache
export FINETUNE_CACHE ?= $(XDG_CACHE_HOME)/finetune-operator
export PATH := $(CURDIR)/.venv/bin:$(FINETUNE_CACHE)/tools/bin:$(PATH)

# The tests start hundreds of processes, each of which would compile the project anew.
unexport PYTHONDONTWRITEBYTECODE

SHELL := bash
BIN := .venv/bin
# Two workers with a thread each: many tests start several ranks of their own.
PYTEST := env OMP_NUM_THREADS=1 $(BIN)/pytest --numprocesses 2 --dist loadfile

.PHONY: help demo test test-fast test-local test-e2e test-cuda lint bench generate lock package images venv clients

help:
	@sed -n 's/^\([a-z0-9-]*\):.*## /\1\t/p' Makefile | expand -t 12

# The script sets up .venv itself, so that it can first say what it will install.
demo: ## Fine-tune a small model on a throwaway cluster, and compare its answers. KEEP=1 keeps the cluster
	@hack/demo.sh $(if $(filter-out 0,$(KEEP)),--keep)

# Building the images and the cluster's tests are the longest chain, so they start first and the rest gives way to them.
test: ## Every check and every test that needs no GPU
	@$(MAKE) --no-print-directory --jobs 3 test-e2e lint test-local YIELD='nice -n 6'

test-fast: venv clients ## The tests that need no cluster, download or trainer process
	$(PYTEST) -m 'not slow and not e2e and not gpu'

test-local: venv clients ## The tests that need no cluster
	$(YIELD) $(PYTEST) -m 'not e2e and not gpu'

# Collecting the other files would import every model.
test-e2e: E2E_TESTS = $(sort $(shell grep -rl --include='test_*.py' 'mark\.e2e' tests))
test-e2e: images venv ## The tests that need a cluster, on a throwaway one
	if hack/cluster.sh check; then hack/cluster.sh run pytest -m e2e $(E2E_TESTS); else $(BIN)/pytest -m e2e -rs $(E2E_TESTS); fi

# The two architectures take different attention kernels, and different ways through a mixture's experts.
# The doctor is the longest test, and on two GPUs it checks all that it does on one.
test-cuda: GPU_TESTS = $(shell grep -rl --include='test_*.py' 'mark\.gpu' tests/trainer)
test-cuda: ## The GPU tests, the kernels' compilation and a real job, on a stand-in for the CUDA runtime (installs 6 GB)
	STANDIN_GPUS=1 STANDIN_SM=80 hack/standin.sh pytest --numprocesses 2 -m gpu -k 'not doctor' tests/cuda $(GPU_TESTS)
	STANDIN_GPUS=2 STANDIN_SM=90 hack/standin.sh pytest -m gpu $(GPU_TESTS)
	STANDIN_GPUS=1 STANDIN_SM=90 hack/standin.sh python benchmarks/cuda/real_job.py

lint: venv clients ## Style, types, import layers, scripts and workflows
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(YIELD) $(BIN)/mypy --cache-dir '$(FINETUNE_CACHE)/mypy'
	$(BIN)/lint-imports
	shellcheck --external-sources --source-path=SCRIPTDIR .ci/run hack/*.sh hack/cluster/*.sh
	actionlint .github/workflows/*.yaml

bench: venv clients ## Every benchmark, one after another
	$(BIN)/pip install -qq --constraint constraints.txt --editable '.[bench]'
	@for benchmark in $$(grep -l __main__ benchmarks/*.py); do \
		echo "==> $$benchmark"; $(BIN)/python $$benchmark || failed="$$failed $$benchmark"; \
	done; [[ -z $$failed ]] || { echo "Failed:$$failed"; exit 1; }

generate: venv ## The CRD, the JSON Schema, the API reference and the tables of recipe keys
	$(BIN)/python -m finetune_api.crd
	$(BIN)/python -m finetune_cli.recipes.manual

lock: ## Pin the images and the tests to the versions that are now in .venv
	$(BIN)/python hack/lock.py

package: venv clients ## The wheel and the chart, in dist/
	$(BIN)/pip wheel -qq --no-deps --wheel-dir dist .
	helm package --destination dist charts/finetune-operator

# They need only pip, so they are built while the packages are installed.
images: $(BIN)/pip clients
	@if hack/cluster.sh check; then hack/cluster.sh build; fi

$(BIN)/pip:
	@hack/venv.sh --empty

venv: $(BIN)/pip
	@hack/venv.sh

clients:
	@hack/tools.sh clients
