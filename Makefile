PYTHON ?= python3
BIN := .venv/bin

.PHONY: demo test docs reference benchmark

demo: .venv/installed
	$(BIN)/python tools/demo.py $(if $(SOURCE),"$(SOURCE)")

# Many tests start processes, so the source is compiled once for all, even where Python is told to keep no bytecode.
test: .venv/installed
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/python -m compileall -q packlake
	$(BIN)/pytest --numprocesses 2 --dist loadgroup

docs: reference
	$(BIN)/mkdocs build --strict

reference: .venv/installed
	$(BIN)/python tools/reference.py

benchmark: .venv/installed
	$(BIN)/python benchmarks/images.py --chart docs/pictures/images.png

.venv/installed: pyproject.toml
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --editable ".[dev,heic,jxl,ray,s3]"
	touch $@
