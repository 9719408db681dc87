PYTHON ?= python3
BIN := .venv/bin

.PHONY: install demo test test-gpu

install: .venv/installed

demo: .venv/installed
	$(BIN)/layerlens demo --overwrite

test: .venv/installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache
	OMP_NUM_THREADS=1 $(BIN)/pytest --numprocesses auto --maxprocesses 4 --dist loadfile

# DATA is any labelled images. Without it, the benchmark makes its own.
test-gpu: .venv/installed-dev
	$(BIN)/python -c "from layerlens.devices import choose_device; assert choose_device().type != 'cpu', 'No GPU works here.'"
	$(BIN)/pytest tests/test_devices.py
	$(BIN)/python benchmarks/device.py $(DATA)

$(BIN)/pip:
	$(PYTHON) -m venv .venv

.venv/installed: pyproject.toml | $(BIN)/pip
	$(BIN)/pip install --quiet --editable .
	touch $@

.venv/installed-dev: pyproject.toml | $(BIN)/pip
	$(BIN)/pip install --quiet --editable '.[dev,onnx,transformers]'
	touch $@ .venv/installed
