PYTHON ?= python3
MODEL ?= HuggingFaceTB/SmolLM2-1.7B-Instruct
PROMPT ?= Write a Python function that checks whether a number is prime, and explain how it works.

BIN := .venv/bin
PIP := $(BIN)/pip install --quiet --disable-pip-version-check
CORE := $(wildcard csrc/*.cpp csrc/*.h csrc/*/*)
CXX_FILES := $(CORE) $(wildcard tests/*/*.cpp tests/*/*.h)
BUILD_INPUTS := pyproject.toml CMakeLists.txt $(CORE)

.PHONY: run test test-full test-sanitized browser lint format race

# The prompt goes through the environment, so that the shell never reads it.
run: export PROMPT := $(value PROMPT)
run: .venv/built
	@$(BIN)/outrider generate "$(MODEL)" --max-tokens 400 -- "$$PROMPT"

test: .venv/with-test browser
	$(BIN)/pytest

test-full: .venv/with-full browser
	$(BIN)/pytest -m ""

# For the playground's tests: the system's Chromium where we may install that, or else Playwright's.
browser: .venv/with-test
	@if command -v chromium >/dev/null; then :; \
	elif [ "$$($(SUDO) id -u)" = 0 ] && grep -qs '^ID=debian' /etc/os-release; then \
		$(SUDO) apt-get update -qq && $(SUDO) env DEBIAN_FRONTEND=noninteractive \
		apt-get install -y -qq --no-install-recommends chromium >/dev/null; \
	else $(BIN)/playwright install --only-shell chromium; fi

# The core's tests again, on builds with sanitizers. Python starts without the editable install
# (-S), and with the sanitizer's runtime loaded first, as it requires.
# The arguments are a name, the sanitizers, and their runtime.
define sanitized_pytest
	$(PIP) --no-deps --no-build-isolation --upgrade --target build/$(1) \
		-Cbuild-dir=build/$(1)-objects -Ccmake.define.OUTRIDER_SANITIZE=$(2) .
	LD_PRELOAD="$$($(CXX) -print-file-name=$(3)) $$($(CXX) -print-file-name=libstdc++.so)" \
		ASAN_OPTIONS=detect_leaks=0 TSAN_OPTIONS=halt_on_error=1 OPENBLAS_NUM_THREADS=1 \
		PYTHONPATH=build/$(1):$$(echo .venv/lib/*/site-packages) \
		$(BIN)/python -S -m pytest --numprocesses=0 --capture=sys
endef
MEMORY_SANITIZERS := address,undefined,float-cast-overflow

test-sanitized: .venv/with-test
	$(call sanitized_pytest,asan,$(MEMORY_SANITIZERS),libasan.so) tests/core tests/runners/test_cpu.py \
		tests/engine/test_same_output.py -k "not leave_the_text_unchanged"
	$(call sanitized_pytest,tsan,thread,libtsan.so) --noconftest tests/core

lint: .venv/with-lint .venv/with-test
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports
	$(BIN)/clang-format --dry-run --Werror $(CXX_FILES)

format: .venv/with-lint
	$(BIN)/ruff check --fix-only
	$(BIN)/ruff format
	$(BIN)/clang-format -i $(CXX_FILES)

race: .venv/with-race
	$(BIN)/python -m benchmarks.race $(ARGS)

.venv/tools:
	@$(PYTHON) -c 'import sys; sys.version_info >= (3, 11) or sys.exit("Outrider needs Python 3.11 or later. Name one with PYTHON=.")'
	@command -v $(firstword $(CXX)) >/dev/null || { echo 'Outrider needs a C++ compiler. Install g++, or on a Mac run `xcode-select --install`.' >&2; false; }
	$(PYTHON) -m venv .venv
	$(PIP) scikit-build-core nanobind cmake ninja
	@touch $@

.venv/built: .venv/tools $(BUILD_INPUTS)
	@echo "Building Outrider into .venv" >&2
	@$(PIP) --no-build-isolation -Cbuild-dir=build/objects --editable .
	@touch $@

.venv/with-%: .venv/built
	$(PIP) --no-build-isolation -Cbuild-dir=build/objects --editable ".[$*]"
	@touch $@
