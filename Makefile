PYTHON ?= python3
VENV ?= .venv
# A pip constraints file, for `make versions`.
CONSTRAINTS ?=

BIN := $(VENV)/bin
INSTALL := $(BIN)/python -m pip install --quiet $(addprefix --constraint ,$(CONSTRAINTS))

.PHONY: demo test lint bench versions oldest newest bare browser

demo: $(VENV)/.package
	$(BIN)/energon-chatml demo

test: $(VENV)/.tests browser
	$(BIN)/pytest --numprocesses 2 --dist loadfile --quiet

lint: $(VENV)/.tests
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

bench: $(VENV)/.tests
	$(BIN)/python tools/benchmarks/bench.py

versions: oldest newest bare

oldest:
	$(MAKE) test PYTHON=python3.10 VENV=.venv-oldest CONSTRAINTS=tests/constraints-oldest.txt

newest:
	$(MAKE) test PYTHON=python3.12 VENV=.venv-newest

# No extras, from a built wheel, outside the checkout.
bare:
	test -d .venv-bare || $(PYTHON) -m venv .venv-bare
	.venv-bare/bin/python -m pip install --quiet .
	cd / && $(CURDIR)/.venv-bare/bin/energon-chatml demo

# One test opens a page in Chromium.
browser:
	@command -v chromium || command -v chromium-browser || command -v google-chrome || \
		(apt-get update -qq && apt-get install -y -qq chromium) || \
		(echo "Install Chromium, then run this again." && false)

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)
	$(INSTALL) --upgrade pip

$(VENV)/.package: setup.cfg | $(BIN)/python
	$(INSTALL) --editable .
	touch $@

$(VENV)/.tests: setup.cfg tests/requirements-no-deps.txt $(CONSTRAINTS) | $(BIN)/python
	$(INSTALL) --editable '.[test]'
	$(INSTALL) --no-deps --ignore-requires-python --requirement tests/requirements-no-deps.txt
	touch $@ $(VENV)/.package
