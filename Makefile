BIN := .venv/bin
PYTHON ?= python3
INSTALL := $(PYTHON) install.py

.PHONY: report install test lint publish lab lock
.NOTPARALLEL:

report: install
	$(BIN)/cdonbd reproduce $(ARGS)

install:
	@$(INSTALL) $(EXTRAS)

test:
	@$(INSTALL) imaging cluster dev
	command -v chromium >/dev/null || $(BIN)/playwright install chromium || echo "The browser tests need Chromium."
	$(BIN)/pytest -n 2 --dist loadfile --no-loadscope-reorder $(ARGS)

lint:
	@$(INSTALL) imaging cluster dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

publish: install
	$(BIN)/cdonbd reproduce --cohort abide --out reports/published

lab:
	@$(INSTALL) lab
	$(BIN)/jupyter lab notebooks

# Upgrades every pip package and pins the result. CUDA packages are pinned by torch, where its build needs them.
lock:
	@$(INSTALL) imaging cluster lab dev
	$(BIN)/pip install --quiet --upgrade --upgrade-strategy eager --editable ".[reference,cluster,lab,dev]"
	echo "# The pip packages of the published run. Refresh them with: make lock" > constraints.txt
	$(BIN)/pip freeze --local --exclude-editable | grep -Ev '^(gensim|nvidia|cuda|triton)' | sed 's/+.*//' >> constraints.txt
