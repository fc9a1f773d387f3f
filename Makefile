# Each target builds the environment that it needs, from Python 3.15 or later and nothing else.
PYTHON ?= python3
VENV ?= .venv
BENCH_VENV ?= .venv-bench
BIN := $(VENV)/bin
export UV_SYSTEM_CERTS ?= 1

# The comparisons with peers. `chaos`, `console` and `fleet` take far longer, and run only when named.
BENCHMARKS ?= faults grounding speed writes gateway parsing commands

.PHONY: demo test lint format docs bench lock

demo: $(VENV)/.demo  ## the refund shop with a real model; ARGS=--scripted needs none
	$(BIN)/duly demo $(ARGS)

# Many tests start a process, which would compile every module again where PYTHONDONTWRITEBYTECODE is set.
test: lint  ## everything that CI checks
	$(BIN)/python -m compileall -q src tests benchmarks
	$(BIN)/pytest -n 3 --dist worksteal -ra $(ARGS)

lint: $(VENV)/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

format: $(VENV)/.dev
	$(BIN)/ruff check --fix-only .
	$(BIN)/ruff format .

docs: $(VENV)/.dev  ## the manual as a site, in site/
	$(BIN)/mkdocs build

bench: $(BENCH_VENV)/.bench  ## duly beside its peers; BENCHMARKS=speed runs one
	$(BENCH_VENV)/bin/python -m compileall -q src benchmarks
	for name in $(BENCHMARKS); do $(BENCH_VENV)/bin/python -m benchmarks.$$name $(ARGS) || exit; done

lock: $(BIN)/uv  ## pin what pyproject.toml asks for; ARGS=--upgrade moves the pins
	$(BIN)/uv pip compile pyproject.toml --all-extras --group dev --universal --python-version 3.15 \
		--no-annotate --custom-compile-command "make lock" --quiet --output-file requirements.lock $(ARGS)

%/bin/uv:
	$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 15) and "duly needs Python 3.15 or later: set PYTHON")'
	$(PYTHON) -m venv $*
	$*/bin/python -m pip install --quiet uv

$(VENV)/.demo: pyproject.toml requirements.lock | $(BIN)/uv
	$(BIN)/uv pip install --quiet --python $(BIN)/python --constraint requirements.lock --editable '.[local]'
	touch $@

$(VENV)/.dev: pyproject.toml requirements.lock | $(BIN)/uv
	$(BIN)/uv pip install --quiet --python $(BIN)/python --constraint requirements.lock --compile-bytecode \
		--editable '.[all]' --group dev
	touch $@

# The peers pin each other's dependencies, so they live apart. Compiled, as pip leaves them, lest their start be slow.
$(BENCH_VENV)/.bench: pyproject.toml benchmarks/peers.txt | $(BENCH_VENV)/bin/uv
	$(BENCH_VENV)/bin/uv pip install --quiet --python $(BENCH_VENV)/bin/python --compile-bytecode \
		--editable '.[mcp,console,temporal]' --requirement benchmarks/peers.txt
	touch $@

.PRECIOUS: %/bin/uv
