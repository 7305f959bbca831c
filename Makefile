# Each target installs what it needs into .venv. The machine supplies Python and a C++20 compiler.
#
#   make demo         attention beside the standard implementation, on the GPU if there is one
#   make test         the C++ tests, the C++ and C examples, and the Python tests with the manual's code
#   make test-all     the same, compiling GPU kernels for every architecture and not just a sample,
#                     and drawing the random tests' examples from a new seed
#   make test-newest  the Python tests on the newest PyTorch, in place of the oldest supported
#   make test-vllm    the back end for vLLM, in vLLM's own layers and in its whole engine
#   make test-asan    the C++ CPU tests under AddressSanitizer and UndefinedBehaviorSanitizer
#   make test-neon    a sample of them for AArch64, under emulation
#   make lint         formatters in check mode, clang-tidy, ruff, mypy and the layers' order
#   make format       rewrites the sources
#   make sanitize     the C++ GPU tests under compute-sanitizer
#
# With IOATTN_REQUIRE_GPU=1, a test that finds no GPU fails instead of being skipped.

PYTHON ?= python3
VENV ?= .venv
BUILD ?= build
JOBS ?= $(shell getconf _NPROCESSORS_ONLN)

BIN := $(abspath $(VENV))/bin
export PATH := $(BIN):$(PATH)
CONFIGURE := $(BIN)/cmake -G Ninja --log-level=WARNING
CONFIGURE_TESTS := $(CONFIGURE) -S . -DIOATTN_BUILD_TESTS=ON -DPython_EXECUTABLE=$(BIN)/python

# NVIDIA's wheels give the C++ programs NVRTC on a machine with no toolkit.
NVIDIA = $(shell $(BIN)/python -c "import site; print(site.getsitepackages()[0])")/nvidia/cu13
WITH_NVRTC = LD_LIBRARY_PATH=$${LD_LIBRARY_PATH:+$$LD_LIBRARY_PATH:}$(NVIDIA)/lib

sources = $(shell find include src python tests examples -name '*.$(1)' | sort)
CXX_FILES = $(foreach suffix,h c cpp cuh,$(call sources,$(suffix))) .ci/nvrtc_prelude.h

.PHONY: demo test test-cpp test-example test-python test-all test-asan test-neon package cpp
.PHONY: test-newest test-vllm lint format sanitize clean
.NOTPARALLEL:

$(BIN)/pip:
	$(PYTHON) -m venv $(VENV)

# One stamp for each dependency group of pyproject.toml.
$(VENV)/%.group: pyproject.toml | $(BIN)/pip
	$(BIN)/python -m pip install --quiet 'pip>=25.1'
	$(BIN)/python -m pip install --group $*
	touch $@

package: $(VENV)/run.group
	$(BIN)/python -m pip install --no-deps --no-build-isolation -Cbuild-dir=$(BUILD)/python .

cpp: $(VENV)/build.group
	$(CONFIGURE_TESTS) -B $(BUILD)/cpp
	$(BIN)/cmake --build $(BUILD)/cpp -j $(JOBS)

demo: package
	$(BIN)/ioattn demo

# The Python tests build the manual's C and C++ against the package that test-example installs.
test: export IOATTN_TEST_PREFIX = $(abspath $(BUILD))/prefix
test: test-cpp test-example test-python

test-all: export IOATTN_TEST_ALL = 1
test-all: export IOATTN_TEST_SEED ?= $(shell date +%s)
test-all: test

test-cpp: cpp
	$(WITH_NVRTC) $(BUILD)/cpp/tests/cpp/ioattn_tests --gtest_brief=1

test-example: cpp
	$(BIN)/cmake --install $(BUILD)/cpp --prefix $(BUILD)/prefix
	$(CONFIGURE) -S examples/cpp -B $(BUILD)/example -DCMAKE_PREFIX_PATH=$(abspath $(BUILD))/prefix
	$(BIN)/cmake --build $(BUILD)/example
	$(WITH_NVRTC) $(BUILD)/example/attention_example
	$(WITH_NVRTC) $(BUILD)/example/variant_example
	$(CONFIGURE) -S examples/c -B $(BUILD)/c-example -DCMAKE_PREFIX_PATH=$(abspath $(BUILD))/prefix
	$(BIN)/cmake --build $(BUILD)/c-example
	$(BUILD)/c-example/c_example

# Some tests import these. xformers' binaries take 350 MB and are built for another PyTorch.
LIBRARIES := $(patsubst %,$(BUILD)/libraries/with-%.group,xformers transformers4 timm)

$(BUILD)/libraries/%.group: pyproject.toml | $(VENV)/test.group
	rm -rf $(@D)/$*
	$(BIN)/python -m pip install --no-deps --no-compile --target $(@D)/$* --group $*
	rm -f $(@D)/$*/xformers/_C.so $(@D)/$*/xformers/flash_attn_3/_C.so
	touch $@

test-python: export IOATTN_TEST_LIBRARIES = $(abspath $(BUILD))/libraries
test-python: $(VENV)/test.group $(LIBRARIES) package
	$(BIN)/pytest $(PYTEST_FLAGS)

# PyTorch is upgraded last, since the groups' pins on NVIDIA's wheels would hold it back.
NEWEST := VENV=$(VENV)-newest BUILD=$(BUILD)/newest

test-newest:
	$(MAKE) $(NEWEST) $(VENV)-newest/test.group $(VENV)-newest/run.group
	$(MAKE) $(NEWEST) $(BUILD)/newest/libraries/with-timm.group
	$(VENV)-newest/bin/python -m pip install --upgrade torch
	$(VENV)-newest/bin/python -m pip install --upgrade --no-deps \
	  --target $(BUILD)/newest/libraries/with-timm torchvision
	$(MAKE) $(NEWEST) test-python

# vLLM takes some 10 GB, so CI leaves this out.
test-vllm:
	$(MAKE) VENV=$(VENV)-vllm $(VENV)-vllm/vllm.group
	$(VENV)-vllm/bin/python -m pip install --no-deps --no-build-isolation \
	  -Cbuild-dir=$(BUILD)/vllm .
	$(VENV)-vllm/bin/pytest tests/vllm $(PYTEST_FLAGS)

# These two builds have no GPU back end.
test-asan test-neon: override export IOATTN_REQUIRE_GPU = 0

# Every test, in bfloat16 and float32. The other dtypes and the baseline differ in how they read and
# write tensors, and so run the tests of that.
ASAN_FILTER ?= -*/baseline_*:*/avx*_float16:*/avx*_float64:*/avx512_bfloat16
ASAN_TENSORS := Layouts.*/baseline_float16:Layouts.*/avx2_float64:CacheUse.Layouts/*

test-asan: $(VENV)/build.group
	$(CONFIGURE) -S . -B $(BUILD)/asan -DIOATTN_BUILD_TESTS=ON -DIOATTN_BUILD_CUDA=OFF \
	  -DCMAKE_BUILD_TYPE=None -DCMAKE_UNITY_BUILD=ON \
	  -DCMAKE_CXX_FLAGS='-O1 -g1 -fsanitize=address,undefined -fno-sanitize-recover=all'
	$(BIN)/cmake --build $(BUILD)/asan -j $(JOBS)
	seq 0 1 | xargs -P 2 -I {} env GTEST_TOTAL_SHARDS=2 GTEST_SHARD_INDEX={} OMP_WAIT_POLICY=passive \
	  $(BUILD)/asan/tests/cpp/ioattn_tests --gtest_brief=1 --gtest_filter='$(ASAN_FILTER)'
	$(BUILD)/asan/tests/cpp/ioattn_tests --gtest_brief=1 --gtest_filter='$(ASAN_TENSORS)'

# Needs Debian's g++-aarch64-linux-gnu, qemu-user and googletest.
test-neon: $(VENV)/build.group
	$(CONFIGURE) -S cmake/neon -B $(BUILD)/neon --toolchain aarch64.cmake
	$(BIN)/cmake --build $(BUILD)/neon -j $(JOBS) --target check

TIDY := xargs -P $(JOBS) -I {} $(BIN)/clang-tidy --quiet {}
# clang-tidy's wheel has no omp.h; the C++ compiler's serves.
WITH_OPENMP = --extra-arg=-idirafter$(shell $(CXX) -print-file-name=include)
AS_NVRTC := -x cuda --cuda-device-only --cuda-gpu-arch=sm_90a -nocudainc -nocudalib -std=c++20 \
            -Isrc -include .ci/nvrtc_prelude.h -Wno-pragma-once-outside-header
# Sources are checked several to a unit, as most of the time goes into the system's headers.
UNITS := sed -n 's/.*"file": "\(.*\)".*/\1/p' $(BUILD)/lint/compile_commands.json | sort -u | \
         grep -v -e /nanobind -e googletest -e embedded_headers

lint: $(VENV)/lint.group
	@$(BIN)/clang-format --dry-run --Werror $(CXX_FILES)
	$(BIN)/ruff format --check
	$(BIN)/ruff check
	$(BIN)/mypy
	$(BIN)/python .ci/layers.py
	$(CONFIGURE_TESTS) -B $(BUILD)/lint -DIOATTN_BUILD_PYTHON=ON -DCMAKE_UNITY_BUILD=ON \
	  -DCMAKE_DISABLE_PRECOMPILE_HEADERS=ON
	@printf '%s\n' $(call sources,cuh) | $(TIDY) -- $(AS_NVRTC)
	@printf '%s\n' $(call sources,c) | $(TIDY) -- -std=c99 -Iinclude
	@{ $(UNITS); ls examples/cpp/*.cpp; } | $(TIDY) --config-file=.clang-tidy -p $(BUILD)/lint $(WITH_OPENMP)

format: $(VENV)/format.group
	@$(BIN)/clang-format -i $(CXX_FILES)
	$(BIN)/ruff check --fix-only
	$(BIN)/ruff format

SANITIZER ?= $(NVIDIA)/bin/compute-sanitizer
SANITIZE_FILTER ?= Gpu*:*/gpu*

sanitize: cpp $(VENV)/sanitize.group
	for tool in memcheck racecheck synccheck; do \
	  $(WITH_NVRTC) $(SANITIZER) --tool $$tool --error-exitcode 1 \
	    $(BUILD)/cpp/tests/cpp/ioattn_tests --gtest_brief=1 --gtest_filter='$(SANITIZE_FILTER)' \
	    || exit 1; \
	done

clean:
	rm -rf $(BUILD)
