PYTHON ?= python3
BIN := .venv/bin

.PHONY: demo test lint results install

demo: install
	$(BIN)/python offline/tc_iql_adroit.py --env pen --dataset samples/pen.hdf5 --steps 5000 --eval-every 1000

test: install
	OMP_NUM_THREADS=1 $(BIN)/python -m pytest -n 2 --dist worksteal

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/python tools/copies.py

results: install
	results/rebuild.sh

install: .venv/installed

.venv/installed: pyproject.toml requirements.txt requirements-dev.txt
	@$(PYTHON) -c 'import sys; sys.version_info >= (3, 11) or sys.exit("error: needs Python 3.11 or later: make PYTHON=python3.11")'
	test -x $(BIN)/pip || $(PYTHON) -m venv .venv
	$(BIN)/python -m pip install -r requirements-dev.txt
	$(BIN)/python -m pip install --no-deps --no-build-isolation --editable .
	touch $@
