# Every target sets up what it needs, on Linux or macOS.
BIN := .venv/bin
ON_MAC := $(filter Darwin,$(shell uname))
# Before 2.14, MPS's allocator grows with every token of a reply.
TORCH := $(if $(ON_MAC),'torch>=2.14',torch==2.13.0)
OLDEST := $(shell sed -n 's/^ *"transformers>=\([0-9.]*\).*/\1/p' pyproject.toml)
LLAMA_CPP := $(shell grep -o 'llama-cpp-python==[0-9.]*' pyproject.toml)
ON_OLDEST = PYTHONPATH="$(CURDIR)/.venv/oldest"
NATIVE_SOURCES = $(shell find csrc shaders tests -name '*.h' -o -name '*.cpp' -o -name '*.mm' -o -name '*.metal')

MODEL ?= HuggingFaceTB/SmolLM2-135M-Instruct
PROMPT ?= Why is the sky blue?
PYTEST_ARGS ?= -n auto --maxprocesses 4 --dist worksteal

# The tests start many interpreters, and each would compile the same modules again.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: run report check test test-portability test-oldest test-all lint format figures metal apple-cost sanitize

run: .venv/installed-run
	$(BIN)/torch-metalq generate "$(MODEL)" "$(PROMPT)" --format q8_0

# Checks and speeds, for sending to the developers.
report: .venv/installed-run
	$(BIN)/pip install -q $(TORCH) -e . $(LLAMA_CPP) $(if $(ON_MAC),mlx-lm)
	$(BIN)/torch-metalq report > report.txt; status=$$?; cat report.txt; exit $$status

check: lint
	$(BIN)/pytest -q -m 'not slow' $(PYTEST_ARGS)

test: lint
	$(BIN)/pytest -q -m 'not portability' $(PYTEST_ARGS)
ifeq ($(shell uname),Linux)
	TORCH_METALQ_FAKE_MPS=1 $(BIN)/pytest -q $(PYTEST_ARGS)
endif

# The same code for other processors and GPUs, and on the oldest torch and transformers.
test-portability: test-oldest
	$(BIN)/pytest -q -m portability $(PYTEST_ARGS)

# The public API on the oldest transformers. That brings a huggingface_hub without a pytest plugin.
test-oldest: .venv/installed-oldest
	$(ON_OLDEST) $(BIN)/python -c 'from transformers import __version__ as v; assert v == "$(OLDEST)", v'
	$(ON_OLDEST) $(BIN)/pytest -q -p no:huggingface_hub tests/api $(PYTEST_ARGS)

# Every plan with every format and dtype, where `test` takes a sample.
test-all:
	TORCH_METALQ_TEST_ALL=1 $(MAKE) test test-portability

lint: .venv/installed-test
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports
	@$(BIN)/clang-format --dry-run --Werror $(NATIVE_SOURCES)

format: .venv/installed-test
	$(BIN)/ruff check --fix-only .
	$(BIN)/ruff format .
	@$(BIN)/clang-format -i $(NATIVE_SOURCES)

# The manual's tables and pictures, from docs/reports.
figures: .venv/installed-test
	$(BIN)/python scripts/write_figures.py

# Needs a Mac with Xcode. Apple's compiler reads each shader in the versions of the language that
# it may meet. Those for Metal 4 need the macOS 26.2 SDK.
metal: .venv/installed-run
	$(BIN)/python scripts/write_shaders.py build/metal
	newest=$$({ echo 26.2; xcrun --show-sdk-version; } | sort -VC && echo 4.0); \
	for version in 3.1 3.2 $$newest; do \
	  find build/metal/$${version%.*} -name '*.metal' -print0 | \
	    xargs -0 -n 1 -P 4 xcrun metal -std=metal$$version -fno-fast-math -c -o /dev/null || exit; \
	done

# Needs Debian. The first run fetches Mesa's compiler for Apple GPUs, half a gigabyte.
apple-cost: .venv/installed-run
	$(BIN)/python -m scripts.apple_cost $(COST_ARGS)

# Needs an NVIDIA GPU and the CUDA toolkit.
sanitize: .venv/installed-test
	PYTHON=$(BIN)/python scripts/sanitize.sh

.venv/installed-run: pyproject.toml scripts/set-up.sh
	scripts/set-up.sh run
	$(BIN)/pip install -q $(TORCH) -e .
	touch $@

# llama-cpp-python takes minutes to build, once: pip keeps the wheel.
report .venv/installed-test: export CMAKE_ARGS += -DCMAKE_PROJECT_INCLUDE=$(CURDIR)/scripts/llama-cpp.cmake
.venv/installed-test: pyproject.toml scripts/set-up.sh
	scripts/set-up.sh test
	$(BIN)/pip install -q $(TORCH) -e '.[dev]'
	touch $@ .venv/installed-run

.venv/installed-oldest: .venv/installed-test
	rm -rf .venv/oldest
	$(BIN)/pip install -q --no-warn-conflicts --target .venv/oldest transformers==$(OLDEST)
	touch $@
