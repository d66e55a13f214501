# Every target does its own set-up. Tools and images are kept in FINETUNE_CACHE, Python packages in .venv.
XDG_CACHE_HOME ?= $(HOME)/.cache
export FINETUNE_CACHE ?= $(XDG_CACHE_HOME)/finetune-operator
export PATH := $(CURDIR)/.venv/bin:$(FINETUNE_CACHE)/tools/bin:$(PATH)

SHELL := bash
BIN := .venv/bin
# Two workers with a thread each: many tests start several ranks of their own.
PYTEST := OMP_NUM_THREADS=1 $(BIN)/pytest --numprocesses 2 --dist loadfile

.PHONY: help demo test test-fast test-local test-e2e lint bench generate lock package venv clients

help:
	@sed -n 's/^\([a-z0-9-]*\):.*## /\1\t/p' Makefile | expand -t 12

demo: venv ## Fine-tune a small model on a throwaway cluster, and compare its answers
	@hack/demo.sh

# The cluster's tests spend much of their time waiting, which the others can use.
test: lint ## Every check and every test that needs no GPU
	@$(MAKE) --no-print-directory --jobs 2 test-local test-e2e

test-fast: venv clients ## The tests that need no cluster, download or trainer process
	$(PYTEST) -m 'not slow and not e2e and not gpu'

test-local: venv clients ## The tests that need no cluster
	$(PYTEST) -m 'not e2e and not gpu'

test-e2e: venv ## The tests that need a cluster, on a throwaway one
	if hack/cluster.sh check; then hack/cluster.sh run pytest -m e2e; else $(BIN)/pytest -m e2e -rs; fi

lint: venv clients ## Style, types, import layers, scripts and workflows
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports
	shellcheck --external-sources --source-path=SCRIPTDIR .ci/run hack/*.sh hack/cluster/*.sh
	actionlint .github/workflows/*.yaml

bench: venv clients ## Every benchmark, one after another
	$(BIN)/pip install -qq --constraint constraints.txt --editable '.[bench]'
	@set -e; for benchmark in $$(grep -l __main__ benchmarks/*.py); do echo "==> $$benchmark"; $(BIN)/python $$benchmark; done

generate: venv ## The CRD, the JSON Schema and the API reference, from the pydantic models
	$(BIN)/python -m finetune_api.crd

lock: ## Pin the images and the tests to the versions that are now in .venv
	$(BIN)/python hack/lock.py

package: venv clients ## The wheel and the chart, in dist/
	$(BIN)/pip wheel -qq --no-deps --wheel-dir dist .
	helm package --destination dist charts/finetune-operator

venv:
	@hack/venv.sh

clients:
	@hack/tools.sh clients
