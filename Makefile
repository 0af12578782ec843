PYTHON ?= python3
VENV ?= .venv
CONSTRAINTS ?= tests/constraints-usual.txt

BIN := $(VENV)/bin
INSTALL := $(BIN)/python -m pip install --quiet $(addprefix --constraint ,$(CONSTRAINTS))
PYTEST := $(BIN)/pytest --numprocesses 2 --dist loadfile --quiet

# The second environment has megatron-core 0.21 and Energon 8. pyenv finds python3.12 only when it is told to.
NEWEST := PYTHON="PYENV_VERSION=3.12 python3.12" VENV=.venv-newest CONSTRAINTS=tests/constraints-newest.txt
MEGATRON_TESTS := tests/trainers/with_megatron

.PHONY: demo test suite environment lint bench checkouts gpu versions oldest newest bare browser

demo: $(VENV)/.package
	$(BIN)/energon-chatml demo

test: browser
	$(MAKE) suite TESTS="--ignore $(MEGATRON_TESTS)"
	$(MAKE) suite $(NEWEST) TESTS="$(MEGATRON_TESTS) tests/loading tests/_energon"

suite: $(VENV)/.tests
	$(PYTEST) $(TESTS)

environment: $(VENV)/.tests

lint: $(VENV)/.tests
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

bench: $(VENV)/.tests
	$(BIN)/python tools/benchmarks/bench.py

# make checkouts MEGATRON_LM=... PAI=... runs those projects' own scripts on our batches, on the CPU.
checkouts:
	@test -f "$(MEGATRON_LM)/pretrain_gpt.py" -a -d "$(PAI)/megatron_patch" || \
		(echo "Set MEGATRON_LM and PAI to checkouts of Megatron-LM and Pai-Megatron-Patch." && false)
	$(MAKE) environment $(NEWEST)
	MEGATRON_LM="$(abspath $(MEGATRON_LM))" PAI="$(abspath $(PAI))" .venv-newest/bin/pytest --quiet \
		$(MEGATRON_TESTS)/test_megatron_lm.py $(MEGATRON_TESTS)/checkout_pai.py

gpu:
	$(MAKE) environment $(NEWEST)
	@.venv-newest/bin/python -c "import sys, torch; torch.cuda.is_available() or sys.exit('torch finds no GPU.')"
	.venv-newest/bin/pytest --quiet $(MEGATRON_TESTS)/test_gpu.py
	.venv-newest/bin/python tools/benchmarks/bench_row_times.py

versions: oldest newest bare

oldest: browser
	$(MAKE) suite PYTHON="PYENV_VERSION=3.10 python3.10" VENV=.venv-oldest CONSTRAINTS=tests/constraints-oldest.txt

newest: browser
	$(MAKE) suite $(NEWEST)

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
