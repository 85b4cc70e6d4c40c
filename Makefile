PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
# The folder of the real logs, for the targets that need them.
DATA ?= ../shared/data

.DEFAULT_GOAL := help
.PHONY: help setup run test docs format demo results bench bench-scale bench-serve
.PHONY: test-serving test-postgres test-gpu test-libraries

help: ## List the targets
	@grep -hE '^[a-z-]+:.*## ' $(MAKEFILE_LIST) | awk -F ':.*## ' '{printf "  %-14s %s\n", $$1, $$2}'

setup: $(VENV)/.installed ## Install the package and its tools into .venv

$(VENV)/.installed: pyproject.toml constraints.txt
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install --quiet --constraint constraints.txt --editable '.[dev]'
	touch $@

run: setup ## Do the main job on the synthetic demo log, into runs/demo
	$(BIN)/hgru run --out runs/demo

test: setup docs ## Build the site, lint, check types and run the tests
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	OMP_NUM_THREADS=1 OMP_WAIT_POLICY=PASSIVE POLARS_MAX_THREADS=1 $(BIN)/pytest -q -n 2 --dist loadfile --no-loadscope-reorder

docs: setup ## Build the manual into site/, and fail on a broken link
	$(BIN)/mkdocs build --strict

format: setup ## Format the code, and fix what ruff can
	$(BIN)/ruff check --fix .
	$(BIN)/ruff format .

demo: setup ## Rebuild the synthetic run that ships in the package
	$(BIN)/python experiments/make_demo.py

results: setup ## Train what is missing under runs/results, and rebuild the tables of docs/results.md
	$(BIN)/python experiments/studies/results.py --data $(DATA) --runs runs/results

bench: setup ## Time every interface at 5k, 50k and 232k items
	$(BIN)/python experiments/benchmarks/bench.py

bench-scale: setup ## Time `prepare` at Tianchi's size and each command at 30Music's
	$(BIN)/python experiments/benchmarks/bench_prepare.py
	$(BIN)/python experiments/benchmarks/bench_scale.py

bench-serve: setup ## Load `hgru serve` with two workers. RUN=DIR serves your own run
	$(BIN)/python experiments/benchmarks/bench_serve.py $(RUN)

test-serving: setup ## Kill a loaded server ten times, and run A/B tests with simulated users
	OMP_NUM_THREADS=1 $(BIN)/pytest -q -rP -m slow -k 'not postgres' tests/recommender

test-postgres: setup ## Install and start PostgreSQL, and run the event store's tests on it
	OMP_NUM_THREADS=1 bash tests/with_postgres.sh $(BIN)/pytest -q -m '' -k postgres tests/recommender

test-gpu: setup ## Run the GPU tests and the benchmark on a GPU
	$(BIN)/python -c 'import torch; assert torch.cuda.is_available(), "No GPU was found."'
	$(BIN)/pytest -q tests/test_devices.py
	$(BIN)/python experiments/benchmarks/bench.py --device cuda

# A venv of its own, since these libraries' pins conflict with constraints.txt.
.venv-libraries/.installed: pyproject.toml experiments/examples/requirements.txt
	$(PYTHON) -m venv .venv-libraries
	.venv-libraries/bin/pip install --quiet --no-compile --editable . \
		--requirement experiments/examples/requirements.txt
	touch $@

test-libraries: .venv-libraries/.installed ## Run the examples of five other RL libraries, and the single-file PPO
	set -e; for example in $(filter-out %/sasrec.py,$(wildcard experiments/examples/*.py)); do \
		echo $$example; HGRU_GYM_RUN= OMP_NUM_THREADS=1 .venv-libraries/bin/python $$example; \
	done
