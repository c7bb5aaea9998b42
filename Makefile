export PATH := $(CURDIR)/.venv/bin:$(PATH)
PY := .venv/bin/python
HAS_BRIDGE = $(PY) -c 'import importlib.util as u; raise SystemExit(not u.find_spec("habana_frameworks"))'

.PHONY: setup demo test lint bench

setup: .venv/.ready

.venv/.ready: setup.cfg scripts/setup.sh
	PATH="$(subst $(CURDIR)/.venv/bin:,,$(PATH))" sh scripts/setup.sh
	touch $@

demo: setup
	if ! $(HAS_BRIDGE); then export LIGHTNING_HPU_EMULATE=2; fi; \
	$(PY) -m lightning_hpu_recipes.bert fit --preset demo

test: setup
	$(PY) -m pytest -n 2

lint: setup
	$(PY) -m ruff check .
	$(PY) -m ruff format --check .
	$(PY) -m mypy

bench: setup
	$(PY) -m benchmarks
