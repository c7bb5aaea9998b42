export PATH := $(CURDIR)/.venv/bin:$(PATH)
PY := .venv/bin/python
PYTEST := pytest -n 2 --dist worksteal
HAS_BRIDGE = $(PY) -c 'import importlib.util as u; raise SystemExit(not u.find_spec("habana_frameworks"))'

.PHONY: setup demo test-quick test test-ci test-slow test-all test-oldest lint bench

setup: .venv/.ready

.venv/.ready: setup.cfg scripts/setup.sh
	PATH="$(subst $(CURDIR)/.venv/bin:,,$(PATH))" sh scripts/setup.sh
	touch $@

demo: setup
	if ! $(HAS_BRIDGE); then export LIGHTNING_HPU_EMULATE=2; fi; \
	$(PY) -m lightning_hpu_recipes.bert fit --preset demo $(ARGS)

test-quick: setup
	HF_HUB_OFFLINE=1 $(PY) -m $(PYTEST) -m "not slow" @tests/quick.txt $(ARGS)

test: setup
	$(PY) -m $(PYTEST) -m "not slow" $(ARGS)

test-slow: setup
	$(PY) -m $(PYTEST) -m slow $(ARGS)

test-ci: setup
	$(PY) -m $(PYTEST) -m "not exhaustive" $(ARGS)

test-all: setup
	$(PY) -m $(PYTEST) $(ARGS)

.venv-oldest/.ready: setup.cfg scripts/setup-oldest.sh
	sh scripts/setup-oldest.sh
	touch $@

test-oldest: .venv-oldest/.ready
	PATH="$(CURDIR)/.venv-oldest/bin:$$PATH" python -m $(PYTEST) -m "not slow" $(ARGS)

lint: setup
	$(PY) -m ruff check .
	$(PY) -m ruff format --check .
	$(PY) -m mypy

# glibc keeps freed memory, as a device's allocator does. Otherwise page faults decide the shorter comparisons.
bench: setup
	MALLOC_MMAP_MAX_=0 MALLOC_TRIM_THRESHOLD_=17179869184 $(PY) -m benchmarks $(ARGS)
