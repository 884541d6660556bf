PYTHON ?= python3
BIN := .venv/bin
INSTALLED := .venv/.installed
PYTEST := $(BIN)/pytest --numprocesses=auto --maxprocesses=4 --dist=worksteal
WHEEL := .venv/mmpretrain-wheel
REFERENCE ?= $(wildcard ../shared/reference)
ORACLE ?= $(if $(REFERENCE),$(REFERENCE)/oracle)
PHOTOS ?= $(wildcard ../shared/data/flowers)
BENCH_RUN := runs/bench-$(shell date +%Y%m%d-%H%M%S)

# Without cached bytecode, each process that a test starts would compile the source again.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: install demo test test-slow sweep bench lint format docs

install: $(INSTALLED)

$(INSTALLED): pyproject.toml
	test -x $(BIN)/pip || $(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --quiet --editable ".[dev]"
	touch $@

demo: $(INSTALLED)
	$(BIN)/parfocal demo

test: $(INSTALLED)
	$(PYTEST) -m "not slow"

test-slow: $(INSTALLED)
	$(PYTEST) -m slow

lint: $(INSTALLED)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

sweep: $(INSTALLED)
	test -d $(WHEEL) || $(BIN)/python -m pip install --quiet --no-deps --target $(WHEEL) mmpretrain==1.2.0
	$(BIN)/python tools/sweep_mmpretrain.py $(WHEEL)/mmpretrain/.mim/configs $(ORACLE)
	$(if $(ORACLE),$(BIN)/python tools/check_schedules.py $(WHEEL)/mmpretrain/.mim/configs $(ORACLE))
	$(if $(REFERENCE),$(BIN)/python tools/convert_published.py $(REFERENCE))

bench: $(INSTALLED)
	$(if $(PHOTOS),,$(error Name a folder with train/ and val/ of class folders: make bench PHOTOS=FOLDER))
	$(BIN)/python -m pip install --quiet --editable ".[bench]"
	$(BIN)/python benchmarks/training.py $(PHOTOS)
	$(BIN)/python benchmarks/loading.py $(PHOTOS)
	$(BIN)/python benchmarks/whole_runs.py $(PHOTOS) --keep $(BENCH_RUN)
	$(BIN)/python benchmarks/partial_fc.py
	$(BIN)/python benchmarks/index.py
	$(BIN)/python benchmarks/grouping.py
	$(BIN)/python benchmarks/estimates.py $(PHOTOS)
	$(BIN)/python benchmarks/quantization.py $(BENCH_RUN)
	$(BIN)/python benchmarks/loaded_model.py $(BENCH_RUN) $(firstword $(wildcard $(PHOTOS)/val/*/*))

format: $(INSTALLED)
	$(BIN)/ruff format .
	$(BIN)/ruff check --fix .

docs: $(INSTALLED)
	$(BIN)/python tools/write_recipe_reference.py
