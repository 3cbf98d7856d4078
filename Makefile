PYTHON ?= python3
BIN := .venv/bin
INSTALL := $(BIN)/uv pip install --quiet --python $(BIN)/python --constraint constraints.txt --editable
# vLLM is large, and the demo uses it only where there is a GPU.
DEMO_EXTRAS := $(shell nvidia-smi -L >/dev/null 2>&1 && echo '[vllm]')

# Every actor is a new process, and without cached bytecode each would compile torch's source again.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo test test-long test-quick lint install constraints

demo: .venv/demo.stamp
	$(BIN)/grpo train quickstart

# In their own order the files that start whole runs come first, so neither process waits at the end.
test: install
	$(BIN)/pytest -m "not long" --numprocesses 2 --dist loadfile --no-loadscope-reorder

test-long: install
	$(BIN)/pytest -m long

test-quick: install
	$(BIN)/pytest tests/unit --quiet -m "not slow and not long" --numprocesses 2 --dist loadfile

# mypy cannot follow the mapping from flows/ to grpo_flows, so it gets links under the installed names.
lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	mkdir -p .venv/sources
	ln -sfn ../../flows .venv/sources/grpo_flows
	ln -sfn ../../tasks .venv/sources/grpo_tasks
	MYPYPATH=.venv/sources $(BIN)/mypy -p grpo_core -p grpo_flows -p grpo_tasks
	$(BIN)/lint-imports --no-cache

install: .venv/test.stamp

constraints: $(BIN)/uv
	$(BIN)/uv pip compile --quiet pyproject.toml --all-extras --universal --python-version 3.11 \
		--no-annotate --no-header --output-file constraints.txt

.venv/demo.stamp: pyproject.toml constraints.txt | $(BIN)/uv
	$(INSTALL) '.$(DEMO_EXTRAS)'
	touch $@

.venv/test.stamp: pyproject.toml constraints.txt | $(BIN)/uv
	$(INSTALL) '.[test]'
	touch $@

$(BIN)/uv:
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "Python 3.11 or later is needed: make PYTHON=...")'
	$(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --quiet --disable-pip-version-check uv
