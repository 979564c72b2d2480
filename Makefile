PYTHON ?= python3
BIN := .venv/bin

.PHONY: demo test lint results install

demo: install
	$(BIN)/python offline/tc_iql_adroit.py --env pen --dataset samples/pen.hdf5 --steps 5000 --eval-every 1000

test: install
	OMP_NUM_THREADS=1 $(BIN)/python -m pytest -n 2 --dist worksteal -m 'not cuda'
	if command -v nvidia-smi; then OMP_NUM_THREADS=1 $(BIN)/python -m pytest -m cuda; fi

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	@# mypy needs the folders where an install puts them, inside the package
	rm -rf build/typed && mkdir -p build/typed && cp -rp onefile_rl benchmarks build/typed
	cp -rp offline online atari goal_conditioned tools build/typed/onefile_rl
	cd build/typed && ../../$(BIN)/mypy --config-file ../../pyproject.toml --cache-dir ../../.mypy_cache onefile_rl benchmarks

results: install
	results/rebuild.sh

install: .venv/installed

.venv/installed: pyproject.toml requirements.txt requirements-dev.txt
	@$(PYTHON) -c 'import sys; sys.version_info >= (3, 11) or sys.exit("error: needs Python 3.11 or later: make PYTHON=python3.11")'
	test -x $(BIN)/pip || $(PYTHON) -m venv .venv
	$(BIN)/python -m pip install -r requirements-dev.txt
	touch $@
