PYTHON ?= python3
BIN := .venv/bin
INSTALLED := .venv/.installed
PYTEST := $(BIN)/pytest --numprocesses=auto --maxprocesses=4 --dist=worksteal
LITERT := .venv/litert
WHEEL := .venv/mmpretrain-wheel
REFERENCE ?= $(wildcard ../shared/reference)
ORACLE ?= $(if $(REFERENCE),$(REFERENCE)/oracle)
PHOTOS ?= $(wildcard ../shared/data/flowers)
BENCH_RUN := runs/bench-$(shell date +%Y%m%d-%H%M%S)

# Without cached bytecode, each process that a test starts would compile the source again.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: install demo test test-slow test-litert sweep bench gpu-bundle gpu-check lint format docs site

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

# LiteRT's converter needs older libraries than the other tests do, so it lies in an environment over the usual one.
$(LITERT)/.installed: $(INSTALLED)
	$(BIN)/python -m venv $(LITERT)
	$(BIN)/python -c "import site; print(f'import site; site.addsitedir({site.getsitepackages()[0]!r})')" \
		> "$$($(LITERT)/bin/python -c 'import site; print(site.getsitepackages()[0])')/usual.pth"
	$(LITERT)/bin/python -m pip install --quiet --no-warn-conflicts --editable ".[litert]"
	touch $@

test-litert: $(LITERT)/.installed
	$(LITERT)/bin/python -m pytest --numprocesses=2 tests/exports/test_targets.py -k litert

lint: $(INSTALLED)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/mypy --platform darwin --cache-dir .mypy_cache/darwin
	$(BIN)/mypy --platform win32 --cache-dir .mypy_cache/win32
	$(BIN)/lint-imports

sweep: $(INSTALLED)
	test -d $(WHEEL) || $(BIN)/python -m pip install --quiet --no-deps --target $(WHEEL) mmpretrain==1.2.0
	$(BIN)/python tools/sweep_mmpretrain.py $(WHEEL)/mmpretrain/.mim/configs $(ORACLE)
	$(if $(ORACLE),$(BIN)/python tools/check_schedules.py $(WHEEL)/mmpretrain/.mim/configs $(ORACLE))
	$(if $(REFERENCE),$(BIN)/python tools/convert_published.py $(REFERENCE))

bench: $(INSTALLED)
	$(if $(PHOTOS),,$(error Name a folder with train/ and val/ of class folders: make bench PHOTOS=FOLDER))
	$(BIN)/python -m pip install --quiet --editable ".[bench]"
	$(BIN)/python benchmarks/operators.py
	$(BIN)/python benchmarks/training.py $(PHOTOS)
	$(BIN)/python benchmarks/loading.py $(PHOTOS)
	$(BIN)/python benchmarks/whole_runs.py $(PHOTOS) --keep $(BENCH_RUN)
	$(BIN)/python benchmarks/partial_fc.py
	$(BIN)/python benchmarks/index.py
	$(BIN)/python benchmarks/grouping.py
	$(BIN)/python benchmarks/estimates.py $(PHOTOS)
	$(BIN)/python benchmarks/layout_memory.py
	$(BIN)/python benchmarks/unlabelled.py $(PHOTOS)/train $(PHOTOS)/val
	$(BIN)/python benchmarks/few_bits.py $(PHOTOS)
	$(if $(SETS),$(BIN)/python benchmarks/defaults.py $(foreach set,$(SETS),$(set)/train=$(set)/test) --keep $(BENCH_RUN)-sets)
	$(if $(SETS),$(BIN)/python benchmarks/trust.py $(SETS) --runs $(BENCH_RUN)-sets)
	$(BIN)/python benchmarks/quantization.py $(BENCH_RUN)
	$(BIN)/python benchmarks/loaded_model.py $(BENCH_RUN) $(firstword $(wildcard $(PHOTOS)/val/*/*))

gpu-bundle:
	$(PYTHON) tools/gpu_check.py bundle --python $(or $(GPU_PYTHON),3.12)

gpu-check:
	$(PYTHON) tools/gpu_check.py run $(if $(REHEARSE),--rehearse)

format: $(INSTALLED)
	$(BIN)/ruff format .
	$(BIN)/ruff check --fix .

docs: $(INSTALLED)
	$(BIN)/python tools/write_recipe_reference.py

# A link to a missing page or heading fails it.
site: $(INSTALLED)
	NO_MKDOCS_2_WARNING=1 $(BIN)/mkdocs build
