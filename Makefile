# Each target sets up its own virtual environment the first time, and again when pyproject.toml changes.
PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
# The peers weigh gigabytes, so they are kept apart.
BENCH_VENV ?= .venv-bench
# Flower and Ray pin packages that the other tests use.
FLEET_VENV ?= .venv-fleet
COMMA := ,

.PHONY: demo test test-fleet test-cpus lint bench clean

demo: $(VENV)/.has-strop
	$(BIN)/strop demo

test: $(VENV)/.has-dev
	$(BIN)/python -m pytest -n auto $(ARGS)

# Cortex-A72 has plain NEON and Cortex-A76 dot products; Haswell has AVX2 and Nehalem SSE4. Needs Debian's qemu-user.
CPUS ?= cortex-a72 cortex-a76 Haswell Nehalem
test-cpus: $(VENV)/.has-dev
	set -e; for cpu in $(CPUS); do \
		PYTHON=$(BIN)/python scripts/emulate.sh $$cpu -q tests/backends/test_cases.py tests/backends/test_methods.py $(ARGS); \
	done

test-fleet: $(FLEET_VENV)/.has-fleet
	scripts/offline.sh $(FLEET_VENV)/bin/python -m pytest tests/fleet $(ARGS)

lint: $(VENV)/.has-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

bench: $(BENCH_VENV)/.has-bench
	$(BENCH_VENV)/bin/python -m benchmarks $(ARGS)

clean:
	rm -rf .venv .venv-bench .venv-fleet build dist

define install
	test -x $(@D)/bin/pip || $(PYTHON) -m venv $(@D)
	$(@D)/bin/pip install --quiet --disable-pip-version-check --editable '$(1)' $(2)
	touch $@
endef

$(VENV)/.has-strop: pyproject.toml
	$(call install,.)

$(VENV)/.has-dev: pyproject.toml
	$(call install,.[dev])

$(FLEET_VENV)/.has-fleet: pyproject.toml
	$(call install,.[flower$(COMMA)ray],onnxruntime pytest)

$(BENCH_VENV)/.has-bench: pyproject.toml
	$(call install,.[bench])
