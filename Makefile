PYTHON ?= python3
BIN := .venv/bin

.PHONY: demo test test-device test-gpu test-oldest test-package test-docs test-guides docs reference install lint
.PHONY: bench bench-edges bench-das

demo: install
	$(BIN)/lesion audit openai-community/gpt2 --prompts examples/prompts.csv --circuit L9H9,L9H6,L10H0

# Most tests use tiny models, which gain nothing from a second thread.
PYTEST := OMP_NUM_THREADS=1 $(BIN)/pytest -n 2 --dist worksteal

test: install
	$(PYTEST) $(TESTS)

# The methods' tests use GPT-2, so two more bring in rotary positions.
SPLIT := --split tests/engine/test_devices.py 'tests/engine/test_contract.py::test_paths_and_frozen_parts[llama]' \
	'tests/engine/test_edges.py::test_all_edges_give_the_clean_run_and_none_the_counterfactuals[llama]'

test-device: install
	$(PYTEST) --device simulated tests/engine/test_devices.py
	$(PYTEST) --device simulated $(SPLIT)

test-gpu: install
	$(PYTEST) --device cuda tests/engine tests/interventions
	$(PYTEST) --device cuda $(SPLIT)
	$(BIN)/python benchmarks/gpu.py $(ARGS)

# These are the tests that meet transformers or the hub client. The others would only repeat `make test`.
VERSIONED := $(addprefix tests/engine/test_,checkpoints.py contract.py loading.py users_models.py large_models.py kernels.py) \
	tests/interventions/test_generate.py tests/methods/test_retrieval_cache.py tests/cli/test_hub.py

# The newer hub client's pytest plugin would not load beside the older client.
test-oldest: .venv/oldest/.installed
	PYTHONPATH="$(CURDIR)/.venv/oldest" PYTEST_DISABLE_PLUGIN_AUTOLOAD=1 $(PYTEST) -p xdist.plugin $(or $(TESTS),$(VERSIONED))

test-package:
	PYTHON=$(PYTHON) .ci/check-package

QUICK_PAGES := README.md $(addprefix docs/,edits.md formats.md inputs.md look.md models.md reference/edits.md)
SLOW_PAGES := $(filter-out $(QUICK_PAGES) docs/coming-from.md,$(wildcard docs/*.md))

test-docs: docs
	$(BIN)/python tools/examples.py $(ARGS) $(or $(PAGES),$(QUICK_PAGES))

# ARGS=--update writes the outputs into the pages.
test-guides: test-docs .venv-peers/.installed
	$(BIN)/python tools/examples.py $(ARGS) $(SLOW_PAGES)
	.venv-peers/bin/python tools/examples.py $(ARGS) docs/coming-from.md
	PYTHON=$(PYTHON) .ci/check-package docs/tutorial.md

docs: install
	rm -rf build/manual
	mkdir -p build/manual
	cp -R README.md CHANGELOG.md CONTRIBUTING.md LICENSE docs examples build/manual
	$(BIN)/zensical build --strict --clean
	@echo "To read it, with search: $(PYTHON) -m http.server --bind 127.0.0.1 --directory build/site"

reference: install
	$(BIN)/python -m tools.reference
	$(BIN)/python -m tools.notebook

install: .venv/.installed

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# ARGS="heads ridge" runs only those, and ARGS=--help lists the rest.
bench: .venv-peers/.installed
	.venv-peers/bin/python benchmarks/run.py $(ARGS)

# ARGS="8 16" sets the batch sizes to try in auto-circuit.
bench-edges: install .venv-auto-circuit/.installed
	$(BIN)/python benchmarks/edges_speed.py .venv-auto-circuit/bin/python $(ARGS)

# ARGS="0.01 0.1" sets the learning rates to try in pyvene.
bench-das: install .venv-pyvene/.installed
	$(BIN)/python benchmarks/das_speed.py .venv-pyvene/bin/python $(ARGS)

.venv/.installed: pyproject.toml constraints.txt
	@$(PYTHON) -c 'import sys; sys.version_info >= (3, 11) or sys.exit("lesion needs Python 3.11 or later. Name one, as in: make PYTHON=python3.12")'
	$(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --quiet -c constraints.txt -e ".[dev]"
	touch $@

# The oldest supported transformers and the hub client that it needs, to be put in front of the tested ones.
.venv/oldest/.installed: .venv/.installed
	rm -rf .venv/oldest
	$(BIN)/python -m pip install --quiet --no-deps --target .venv/oldest \
		certifi httpcore==1.0.9 httpx==0.29.0 huggingface_hub==1.33.0 transformers==5.17.0
	touch $@

# The peers limit which transformers can be used, so they get an environment of their own.
.venv-peers/.installed: pyproject.toml benchmarks/requirements.txt
	$(PYTHON) -m venv .venv-peers
	.venv-peers/bin/python -m pip install --quiet -r benchmarks/requirements.txt -e .
	touch $@

.venv-auto-circuit/.installed .venv-pyvene/.installed: .venv-%/.installed: benchmarks/%.txt
	$(PYTHON) -m venv .venv-$*
	.venv-$*/bin/python -m pip install --quiet -r $<
	touch $@
