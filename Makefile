PYTHON ?= python3
# cpu or cuda
VARIANT ?= cpu
# For `make bench`: the folder of data sets that docs/benchmarks.md describes.
DATA ?= data

BIN := .venv/bin
PIP := -m pip install --quiet --disable-pip-version-check --no-warn-conflicts
INSTALLED := .venv/.installed-$(VARIANT)
# In the files' order, in which the long end-to-end tests come early and leave no core idle at the end.
TWO_AT_A_TIME := OMP_NUM_THREADS=1 $(BIN)/pytest -n 2 --dist loadfile --no-loadscope-reorder

.PHONY: install demo test test-all test-image lint bench lock manifest

install: $(INSTALLED)

$(INSTALLED): requirements/$(VARIANT).txt pyproject.toml
	@$(PYTHON) requirements/install.py --check
	@echo "Installing into .venv. This takes a few minutes, once."
	$(PYTHON) -m venv --clear .venv
	$(BIN)/python requirements/install.py $(VARIANT)
	$(BIN)/python $(PIP) --no-deps --editable .
	@touch $@

.venv/.dev: requirements/dev.txt $(INSTALLED)
	$(BIN)/python $(PIP) --no-deps -r requirements/dev.txt
	@touch $@

# The benchmarks' peers. RecTools needs an older NumPy than the others.
.venv-%/.installed: requirements/%.txt
	$(PYTHON) -m venv --clear $(@D)
	$(@D)/bin/python $(PIP) --no-deps -r $<
	$(@D)/bin/python $(PIP) -c $< torch
	@touch $@

demo: $(INSTALLED)
	@$(BIN)/python examples/demo.py

# The quick tier: no Ray, no browser, no S3 and no PostgreSQL. With ARGS, any tests of either tier.
test: .venv/.dev
ifdef ARGS
	$(BIN)/pytest $(ARGS)
else
	$(TWO_AT_A_TIME) -m "not slow"
endif

# The tests that start a cluster, or depend on deadlines, have the machine to themselves.
test-all: test
	$(TWO_AT_A_TIME) -m "slow and not alone"
	$(BIN)/pytest tests/e2e -m alone

# Builds deploy/Dockerfile with buildah, and runs the cluster tests in it. It needs root.
test-image: .venv/.dev
	REQUIRE_TOOLS=1 $(BIN)/pytest tests/e2e/test_cluster.py tests/e2e/test_bucket_cluster.py --image

lint: .venv/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

bench: .venv/.dev .venv-peers/.installed .venv-rectools/.installed
	$(BIN)/python -m benchmarks $(DATA) $(ARGS)

lock: .venv/.dev
	$(BIN)/python requirements/lock.py

manifest:
	(echo "# The chart in deploy/chart with its defaults. Change that, and run \`make manifest\`."; \
		helm template shardrec deploy/chart) >deploy/kuberay.yaml
