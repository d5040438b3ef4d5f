PYTHON ?= python3
BIN := .venv/bin
UV := $(BIN)/uv
export PATH := $(CURDIR)/$(BIN):$(PATH)
# JAX and libtpu ask a cloud metadata address unless this is set.
export TPU_SKIP_MDS_QUERY := 1
# torch_xla is built for no other platform.
HAS_TORCH := $(filter Linux-x86_64,$(shell uname -s)-$(shell uname -m))
JAXES := unsupported oldest newest
# The newest JAX needs Python 3.12. PyTorch's environment has it, and elsewhere uv finds or fetches it.
JAXES_PYTHON := $(if $(HAS_TORCH),.venv-torch/bin/python,3.12)

.DEFAULT_GOAL := help
.PHONY: help demo demo-failure check test test-libtpu lint bench soak env env-dev env-torch env-jaxes cluster-up cluster-down images generate constraints

help: ## List the targets
	@awk -F':.*## ' '/^[a-z-]+:.*## /{printf "  %-14s %s\n", $$1, $$2}' $(MAKEFILE_LIST)

demo: env ## Train a small language model on four local hosts
	$(BIN)/spmdjob run examples/lm/job.yaml --local

demo-failure: env ## Watch a host raise, and the job explain it and resume
	@rm -rf .cache/failure-demo
	$(BIN)/spmdjob run examples/failure/job.yaml --local

check: lint ## Lint, types and the fast tests, in under four minutes
	$(BIN)/pytest --quiet --numprocesses 2 --dist loadgroup -m "not slow" \
	  --ignore tests/cluster --ignore tests/ssh --ignore tests/pytorch --ignore tests/jaxes

test: lint env-jaxes ## Lint, then run every test tier. TESTS=tests/unit runs one
	$(BIN)/pytest --numprocesses 2 --dist loadgroup --no-loadscope-reorder $(TESTS)

test-libtpu: .venv/.libtpu ## Install libtpu (x86-64 Linux), and run the tests that only it can judge
	$(BIN)/pytest tests/libtpu

lint: env-dev $(if $(HAS_TORCH),env-torch) ## Check style, types, import rules and that generated files are current
	$(BIN)/ruff check
	$(BIN)/ruff format --check --quiet
	$(BIN)/mypy
	$(if $(HAS_TORCH),$(BIN)/mypy --python-executable .venv-torch/bin/python --python-version 3.12 \
	  --cache-dir .mypy_cache/torch runtime/src/spmd/torch/*.py)
	$(BIN)/lint-imports --no-logo
	$(BIN)/python -m tools.generate --check

bench: env-dev $(if $(HAS_TORCH),env-torch) ## Run the benchmarks. BENCH=feeding runs one
	$(BIN)/python -m benchmarks $(BENCH)

soak: env-dev ## Train through random faults on the test cluster. SEED=1 FAULTS=200
	$(BIN)/python -m tests.soak $(if $(SEED),--seed $(SEED)) $(if $(FAULTS),--faults $(FAULTS))

cluster-up: env ## Start the test cluster, with the chart installed (Linux, as root)
	$(BIN)/python -m tests.testcluster up

cluster-down: env ## Stop the test cluster
	$(BIN)/python -m tests.testcluster down

images: ## Build the images. See images/build for REGISTRY, TAG, VARIANT, BASE and ENGINE
	images/build $(IMAGES)

generate: env ## Write the CRD, the JSON Schema and the reference pages from the code
	$(BIN)/python -m tools.generate

env: .venv/.env ## Create .venv with the project and JAX
env-dev: .venv/.env-dev
env-torch: .venv-torch/.env .venv-torch/bin/activate ## Create .venv-torch with the project and PyTorch/XLA (x86-64 Linux)
env-jaxes: $(JAXES:%=.venv-jax-%/.env) ## Create environments with an unsupported JAX, the oldest and the newest

$(UV): constraints/installer.txt
	@$(PYTHON) -c 'import sys; sys.version_info >= (3, 11) or sys.exit("Python 3.11 or later is needed, and this is %d.%d. Name another: make PYTHON=python3.12" % sys.version_info[:2])'
	$(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --quiet --requirement constraints/installer.txt
	@touch $@

INSTALL = $(UV) pip install --quiet --compile-bytecode --python $(BIN)/python --constraints constraints/main.txt

.venv/.env: $(UV) pyproject.toml constraints/main.txt
	$(INSTALL) --editable '.[jax]'
	@touch $@

.venv/.env-dev: .venv/.env
	$(INSTALL) --editable '.[jax,operator]' --group dev
	@touch $@

.venv/.libtpu: .venv/.env-dev constraints/libtpu.txt
	$(INSTALL) --constraints constraints/libtpu.txt --group tpu
	@touch $@

.venv-torch/.pytorch: constraints/torch-conda.txt constraints/torch-installer.txt images/torch-xla/install_pytorch.py | $(UV)
	@[ -n "$(HAS_TORCH)" ] || { echo "PyTorch/XLA exists only for x86-64 Linux." >&2; exit 1; }
	$(UV) run --quiet --no-project --isolated --python $(BIN)/python \
	  --with-requirements constraints/torch-installer.txt \
	  images/torch-xla/install_pytorch.py constraints/torch-conda.txt .venv-torch
	@touch $@

# Without conda, nothing else writes one.
.venv-torch/bin/activate: | .venv-torch/.pytorch
	echo 'export PATH="$(CURDIR)/$(@D):$$PATH"' > $@

# The import proves the environment, and leaves the bytecode that halves every later start.
.venv-torch/.env: .venv-torch/.pytorch pyproject.toml constraints/torch.txt
	$(UV) pip install --quiet --compile-bytecode --python .venv-torch/bin/python \
	  --constraints constraints/torch.txt --editable '.[torch-local]' --group torch-dev
	PYTHONDONTWRITEBYTECODE= PJRT_DEVICE=CPU .venv-torch/bin/python -c 'import spmd.torch'
	@touch $@

# The unsupported JAX goes without the project, as in an image that the supervisor brings `spmd` to.
.venv-jax-%/.env: pyproject.toml constraints/jax-%.txt | $(UV) $(if $(HAS_TORCH),.venv-torch/.pytorch)
	$(UV) venv --quiet --clear --no-project --python $(JAXES_PYTHON) $(@D)
	$(UV) pip install --quiet --python $(@D)/bin/python --constraints constraints/jax-$*.txt \
	  --group jax-$* $(if $(filter-out unsupported,$*),--editable '.[jax]')
	PYTHONDONTWRITEBYTECODE= $(@D)/bin/python -c 'import jax'
	@touch $@

PIN_JAX = $(UV) pip compile --quiet --python-version 3.12 --python-platform x86_64-manylinux_2_28 \
  --no-header --no-annotate $(UPGRADE)

constraints: $(UV) ## Pin what pyproject.toml asks for; UPGRADE=--upgrade moves the pins
	$(UV) pip compile --quiet pyproject.toml --universal --python-version 3.11 --extra jax --extra operator \
	  --group dev --group gpu --no-header --no-annotate $(UPGRADE) --output-file constraints/main.txt
	{ echo torch; sed -n 's/^\([a-z][^ ]*\).*/\1/p' constraints/torch-conda.txt; } | \
	  $(UV) pip compile --quiet pyproject.toml --python-platform x86_64-manylinux_2_28 --python-version 3.12 \
	  --extra torch-local --group torch-dev --excludes /dev/stdin --no-header --no-annotate $(UPGRADE) \
	  --output-file constraints/torch.txt
	$(PIN_JAX) --group jax-unsupported --output-file constraints/jax-unsupported.txt
	$(PIN_JAX) pyproject.toml --extra jax --group jax-oldest --output-file constraints/jax-oldest.txt
	$(PIN_JAX) pyproject.toml --extra jax --group jax-newest --output-file constraints/jax-newest.txt
