PYTHON ?= python3
BIN := .venv/bin
INSTALLED := .venv/.installed
WHEEL := .venv/mmpretrain-wheel
ORACLE ?= $(wildcard ../shared/reference/oracle)

.PHONY: install demo test sweep lint format docs

install: $(INSTALLED)

$(INSTALLED): pyproject.toml
	test -x $(BIN)/pip || $(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --quiet --editable ".[dev]"
	touch $@

demo: $(INSTALLED)
	$(BIN)/parfocal demo

test: $(INSTALLED)
	$(BIN)/pytest --numprocesses=auto --maxprocesses=4 --dist=worksteal

lint: $(INSTALLED)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

sweep: $(INSTALLED)
	test -d $(WHEEL) || $(BIN)/python -m pip install --quiet --no-deps --target $(WHEEL) mmpretrain==1.2.0
	$(BIN)/python tools/sweep_mmpretrain.py $(WHEEL)/mmpretrain/.mim/configs $(ORACLE)
	$(if $(ORACLE),$(BIN)/python tools/check_schedules.py $(WHEEL)/mmpretrain/.mim/configs $(ORACLE))

format: $(INSTALLED)
	$(BIN)/ruff format .
	$(BIN)/ruff check --fix .

docs: $(INSTALLED)
	$(BIN)/python tools/write_recipe_reference.py
