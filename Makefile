PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin

.PHONY: setup demo test test-quick test-slow test-gpu gpu lint bench docs constraints

setup: $(VENV)/.installed

# torch comes first, so that no other package's version range picks a build for it.
$(VENV)/.installed: pyproject.toml constraints.txt
	$(PYTHON) -m venv $(VENV)
	$(BIN)/python -m pip install --quiet -c constraints.txt torch
	$(BIN)/python -m pip install --quiet -c constraints.txt -e ".[cpu,baselines,mlflow,sentences,ray-serve,dev]"
	touch $@

demo: setup
	$(BIN)/dist-rec demo
	$(BIN)/dist-rec train tafa_next data=demo_data/events.csv items=demo_data/catalogue.csv out=runs/shop
	$(BIN)/dist-rec export run=runs/shop k=5 'show=[title]' out=runs/shop.csv
	$(BIN)/dist-rec report run=runs/shop out=runs/shop.html
	$(BIN)/dist-rec train polar_hybrid data=demo_data/papers.csv out=runs/papers
	$(BIN)/dist-rec export run=runs/papers k=5 'show=[title]' out=runs/papers.csv

test: setup
	$(BIN)/python -m pytest -n 2 --dist loadgroup --no-loadscope-reorder -m "not slow" $(PYTEST_ARGS)

# The models and the way from them to a list, without the contract that trains every model.
QUICK := core evaluation models project recommend search training
test-quick: setup
	$(BIN)/python -m pytest -n 2 --dist loadfile -m "not slow and not ray and not gpu" \
		$(addprefix tests/,$(QUICK)) --ignore tests/models/test_models.py $(PYTEST_ARGS)

# Run these before a release: an install from git, the papers' jobs, and the longest tests of Ray.
test-slow: setup
	$(BIN)/python -m pytest -m slow $(PYTEST_ARGS)

# The GPU tests on two pretend GPUs. On a machine with real ones, `make test` includes them.
test-gpu: setup
	PATH="$(abspath $(BIN)):$$PATH" PRETEND_GPUS=2 bash ../shared/bin/pretend-gpu python -m pytest -m gpu $(PYTEST_ARGS)

# The GPU tests and timings on a real GPU. It installs nothing, and uses the packages of PYTHON.
gpu:
	$(PYTHON) -m benchmarks.gpu $(GPU_ARGS)

lint: setup
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

# make bench [DATA=folder] [DEVICE=cuda]; docs/speed.md says what the folder holds.
bench: setup
	$(BIN)/python -m benchmarks $(DATA) device=$(or $(DEVICE),auto)

docs: setup
	$(BIN)/python docs/make_keys.py > docs/keys.md

# Pin what is installed now. torch's own GPU dependencies differ by platform, so they are left to torch.
constraints: setup
	$(BIN)/python -m pip list --format=freeze --exclude-editable --exclude pip \
		| grep -Ev '^(nvidia|cuda|triton)' | sed 's/+cpu$$//' > constraints.txt
