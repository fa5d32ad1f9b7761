PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
KERNELS := $(wildcard qmoe/kernels/cpu/src/*)
CXX_FILES := $(KERNELS) $(wildcard tests/emulators/*.h tests/emulators/*.cpp)
LIBRARIES := qmoe/kernels/cpu/*.so
INSTALLED := $(VENV)/.installed

.PHONY: demo test test-backends test-clang test-gpu old-triton old-triton-run compile-models
.PHONY: matrices test-recipes test-real test-slow test-vllm lint format sanitize install clean

demo: $(INSTALLED)
	$(BIN)/python examples/generate.py

test: $(INSTALLED)
	$(BIN)/pytest --numprocesses logical --maxprocesses 8 --dist worksteal

# What `make test` leaves to other builds and compilers. Run it with --jobs. A matrix that passes
# records the hash of its files in .ci/passed, and CI skips it for as long as that hash holds.
MATRIX_cpu = sanitize $(filter-out test-on-$(FASTEST),$(BACKEND_TESTS)) test-clang
MATRIX_gpu = test-gpu
matrices: matrix-gpu matrix-cpu

matrix-%: export OMP_WAIT_POLICY = PASSIVE
matrix-%: $(INSTALLED)
	mkdir -p build .ci/passed
	.ci/fingerprint $* > build/fingerprint-$* || true
	$(MAKE) $(MATRIX_$*)
	mv build/fingerprint-$* .ci/passed/$*

# The kernel tests on every instruction set, emulated where this processor lacks it.
BACKEND_TESTS := $(addprefix test-on-,neon avx512 avxvnni avx2)
test-backends: $(BACKEND_TESTS) test-clang

test-on-%: $(INSTALLED)
	$(BIN)/pytest tests/kernels --backend $* -k test_kernel_

# Clang refuses some of what GCC allows, and is macOS's compiler.
CLANG := clang++ -std=c++17 -Wall -Werror -fsyntax-only -DQMOE_API_CHECKSUM=0 $(filter %.cpp,$(KERNELS))
test-clang:
	$(CLANG) -march=haswell
	$(CLANG) -march=alderlake -DQMOE_AVXVNNI
	$(CLANG) -march=cascadelake -DQMOE_AVX512
	$(CLANG) --target=aarch64-linux-gnu -march=armv8.2-a+dotprod -DQMOE_NEON

# The Triton kernels without a card: compiled for Ampere and Hopper, and with the oldest triton
# interpreted and compiled again. `make test` interprets them with the current one.
OLD_TRITON := build/triton-3.6
GPU_PYTEST := OMP_NUM_THREADS=1 $(BIN)/pytest
test-gpu: compile-for-80 compile-for-90 old-triton
old-triton: old-triton-for-90 old-triton-run old-triton-for-80

compile-for-%: $(INSTALLED)
	$(GPU_PYTEST) tests/gpu --compile-for $*

# The part of that which a change to a layer or a model can break.
compile-models: $(INSTALLED)
	$(GPU_PYTEST) tests/gpu/test_gpu_models.py --compile-for 90

OLD_TRITON_TESTS_80 := tests/gpu/test_gpu_compile.py
OLD_TRITON_TESTS_90 := tests/gpu
old-triton-for-%: $(OLD_TRITON)
	PYTHONPATH=$(OLD_TRITON) $(GPU_PYTEST) $(OLD_TRITON_TESTS_$*) --compile-for $*

old-triton-run: $(OLD_TRITON)
	PYTHONPATH=$(OLD_TRITON) $(GPU_PYTEST) tests/gpu

$(OLD_TRITON): | $(INSTALLED)
	$(BIN)/python -m pip install --target $@ triton==3.6.0

test-recipes: $(INSTALLED)
	$(BIN)/pytest -m recipe --numprocesses 2

test-real: $(INSTALLED)
	$(BIN)/pytest -m real_model

test-slow: $(INSTALLED)
	$(BIN)/pytest -m slow

# Saved folders, loaded by vLLM's own Python. It needs no GPU, and so none of CUDA's packages.
VLLM := build/vllm
test-vllm: $(VLLM)
	PYTHONPATH=$(VLLM) $(BIN)/pytest tests/checkpoint/test_in_vllm.py -m vllm --numprocesses 2

$(VLLM): tests/checkpoint/vllm-requirements.txt | $(INSTALLED)
	rm -rf $@
	$(BIN)/python -m pip install --no-deps --target $@ --requirement $<

lint: $(INSTALLED)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache
	$(BIN)/clang-format --dry-run --Werror $(CXX_FILES)

format: $(INSTALLED)
	$(BIN)/ruff format .
	$(BIN)/clang-format -i $(CXX_FILES)

# The kernel tests under ASan and UBSan, on a build of their own. Needs GCC on Linux.
# At -O1 GCC 12 calls its own AVX-512 intrinsics uninitialized, over some 36,000 lines.
SANITIZERS := -O1 -g1 -fsanitize=address,undefined,float-cast-overflow -fno-sanitize-recover=all \
  -Wno-uninitialized -Wno-maybe-uninitialized
SANITIZED := $(abspath build/sanitized)
FASTEST = $(shell $(BIN)/python -c 'import qmoe; print(qmoe.get_backend())')
sanitize: $(INSTALLED)
	rm -rf $(SANITIZED)
	QMOE_BUILD=$(FASTEST) QMOE_CXXFLAGS="$(SANITIZERS)" \
	  $(BIN)/python setup.py --quiet build --build-base $(SANITIZED) --build-lib $(SANITIZED)/lib
	cd $(SANITIZED)/lib && QMOE_BACKEND=$(FASTEST) ASAN_OPTIONS=detect_leaks=0 \
	  LD_PRELOAD="$$($(CXX) -print-file-name=libasan.so) $$($(CXX) -print-file-name=libstdc++.so)" \
	  $(abspath $(BIN))/python -m pytest --capture=sys $(abspath tests) --ignore $(abspath tests/gpu) \
	  -k "test_kernel_ or replay or capture"

install: $(INSTALLED)

$(INSTALLED): setup.cfg setup.py constraints.txt $(KERNELS)
	test -x $(BIN)/python || $(PYTHON) -m venv $(VENV)
	rm -f $(LIBRARIES)
	$(BIN)/python -m pip install --constraint constraints.txt --editable ".[dev]"
	touch $@

clean:
	rm -rf build dist $(INSTALLED) $(LIBRARIES)
