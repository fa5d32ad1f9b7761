PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
KERNELS := $(wildcard qmoe/kernels/cpu/src/*)
INSTALLED := $(VENV)/.installed

.PHONY: demo test test-real test-slow lint format sanitize install clean

demo: $(INSTALLED)
	$(BIN)/python examples/generate.py

test: $(INSTALLED)
	$(BIN)/pytest

test-real: $(INSTALLED)
	$(BIN)/pytest -m real_model

test-slow: $(INSTALLED)
	$(BIN)/pytest -m slow

lint: $(INSTALLED)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/clang-format --dry-run --Werror $(KERNELS)

format: $(INSTALLED)
	$(BIN)/ruff format .
	$(BIN)/clang-format -i $(KERNELS)

# The kernel tests under ASan and UBSan, on a build of their own. Needs GCC on Linux.
SANITIZED := $(abspath build/sanitized)
sanitize: $(INSTALLED)
	rm -rf $(SANITIZED)
	QMOE_CXXFLAGS="-O1 -g1 -fsanitize=address,undefined,float-cast-overflow -fno-sanitize-recover=all" \
	  $(BIN)/python setup.py --quiet build --build-base $(SANITIZED) --build-lib $(SANITIZED)/lib
	ls $(SANITIZED)/lib/qmoe/kernels/cpu/_avx2*  # a failed build would only skip the tests
	cd $(SANITIZED)/lib && QMOE_BACKEND=avx2 ASAN_OPTIONS=detect_leaks=0 \
	  LD_PRELOAD="$$($(CXX) -print-file-name=libasan.so) $$($(CXX) -print-file-name=libstdc++.so)" \
	  $(abspath $(BIN))/python -m pytest --capture=sys $(abspath tests) -k "test_kernel_ or replay"

install: $(INSTALLED)

$(INSTALLED): setup.cfg setup.py constraints.txt $(KERNELS)
	test -x $(BIN)/python || $(PYTHON) -m venv $(VENV)
	rm -f qmoe/kernels/cpu/_avx2*
	$(BIN)/python -m pip install --constraint constraints.txt --editable ".[dev]"
	touch $@

clean:
	rm -rf build dist $(INSTALLED) qmoe/kernels/cpu/_avx2*
