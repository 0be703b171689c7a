PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin

.PHONY: setup demo test test-gpu lint bench constraints

setup: $(VENV)/.installed

# torch comes first, so that no other package's version range picks a build for it.
$(VENV)/.installed: pyproject.toml constraints.txt
	$(PYTHON) -m venv $(VENV)
	$(BIN)/python -m pip install --quiet -c constraints.txt torch
	$(BIN)/python -m pip install --quiet -c constraints.txt -e ".[cpu,baselines,sentences,ray-serve,dev]"
	touch $@

demo: setup
	$(BIN)/python -m dist_rec.train tafa_rank workers=2 device=cpu out=runs/demo_items
	$(BIN)/python -m dist_rec.export run=runs/demo_items k=5 out=runs/demo_items.parquet
	$(BIN)/python -m dist_rec.report run=runs/demo_items out=runs/demo_items.html
	$(BIN)/python -m dist_rec.train polar_hybrid device=cpu out=runs/demo_articles
	$(BIN)/python -m dist_rec.export run=runs/demo_articles k=5 out=runs/demo_articles.parquet

test: setup
	$(BIN)/python -m pytest -n 2 --dist loadgroup $(PYTEST_ARGS)

# The GPU tests on two pretend GPUs. On a machine with real ones, `make test` includes them.
test-gpu: setup
	PATH="$(abspath $(BIN)):$$PATH" PRETEND_GPUS=2 bash ../shared/bin/pretend-gpu python -m pytest -m gpu $(PYTEST_ARGS)

lint: setup
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

# make bench DATA=folder DEVICE=cuda; docs/speed.md says what the folder holds.
bench: setup
	$(BIN)/python -m benchmarks $(DATA) device=$(or $(DEVICE),auto)

# Pin what is installed now. torch's own GPU dependencies differ by platform, so they are left to torch.
constraints: setup
	$(BIN)/python -m pip list --format=freeze --exclude-editable --exclude pip \
		| grep -Ev '^(nvidia|cuda|triton)' | sed 's/+cpu$$//' > constraints.txt
