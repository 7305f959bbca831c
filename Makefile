# Each target installs what it needs into .venv. The machine supplies Python and a C++20 compiler.
#
#   make demo         attention beside the standard implementation, on the GPU if there is one
#   make wheel        an sdist and a manylinux_2_28 wheel in dist/; needs micromamba, or CONDA=conda
#   make test         the C++ tests, the C++ and C examples, and the Python tests with the manual's code
#   make test-all     the same, compiling GPU kernels for every architecture and not just a sample,
#                     and drawing the random tests' examples from a new seed; then all of test-jax
#   make test-newest  the Python tests on the newest PyTorch, in place of the oldest supported
#   make test-vllm    the back end for vLLM, in vLLM's own layers and in its whole engine
#   make test-jax     the JAX layer, without PyTorch; it needs Python 3.11, as make lint does
#   make test-asan    the C++ CPU tests under AddressSanitizer and UndefinedBehaviorSanitizer
#   make test-neon    a sample of them for AArch64, under emulation
#   make test-wheel   the demo from the wheel and from the sdist, each installed outside the checkout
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

sources = $(shell find include src python ioattn-jax tests examples -name '*.$(1)' | sort)
CXX_FILES = $(foreach suffix,h c cpp cuh,$(call sources,$(suffix))) .ci/nvrtc_prelude.h

.PHONY: demo test test-cpp test-example test-python test-all test-asan test-neon package cpp prefix
.PHONY: wheel test-wheel test-jax lint-jax test-newest test-vllm tools lint format sanitize clean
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

# The wheel is built from the sdist, by conda-forge's GCC against glibc 2.28. The C++ library of
# such systems is too old, so the wheel holds its own, hidden. OpenMP's runtime is left out: the
# extension shares the one that PyTorch has loaded, with its threads and their count.
CONDA ?= micromamba
MACHINE := $(shell uname -m)
CONDA_PLATFORM := linux-$(MACHINE:x86_64=64)
TOOLCHAIN ?= $(abspath $(BUILD))/toolchain
PORTABLE_CXX := $(TOOLCHAIN)/bin/$(MACHINE)-conda-linux-gnu-g++

# Unless its specs are edited, the compiler writes its own path into whatever it links.
$(PORTABLE_CXX):
	$(CONDA) create --yes --quiet --prefix $(TOOLCHAIN) --override-channels --channel conda-forge \
	  gxx_$(CONDA_PLATFORM)=12 sysroot_$(CONDA_PLATFORM)=2.28
	sed -i 's|%{!static:-rpath [^}]*}||' $(TOOLCHAIN)/lib/gcc/*/*/specs

wheel: $(VENV)/wheel.group $(PORTABLE_CXX)
	rm -rf $(BUILD)/wheel dist/ioattn-*
	CXX=$(PORTABLE_CXX) LDFLAGS='-static-libstdc++ -static-libgcc -Wl,--exclude-libs,ALL' \
	  $(BIN)/python -m build --no-isolation --outdir $(BUILD)/wheel
	$(BIN)/auditwheel repair --plat manylinux_2_28_$(MACHINE) --only-plat --exclude libgomp.so.1 \
	  --wheel-dir dist $(BUILD)/wheel/*.whl
	cp $(BUILD)/wheel/*.tar.gz dist

test-wheel: wheel
	PYTHON=$(BIN)/python bash .ci/try-packages dist/ioattn-*.whl dist/ioattn-*.tar.gz

# The Python tests build the manual's C and C++ against the package that test-example installs.
test: export IOATTN_TEST_PREFIX = $(abspath $(BUILD))/prefix
test: test-cpp test-example test-python

test-all: export IOATTN_TEST_ALL = 1
test-all: export IOATTN_TEST_SEED ?= $(shell date +%s)
test-all: test test-jax

test-cpp: cpp
	$(WITH_NVRTC) $(BUILD)/cpp/tests/cpp/ioattn_tests --gtest_brief=1

prefix: cpp
	$(BIN)/cmake --install $(BUILD)/cpp --prefix $(BUILD)/prefix

test-example: prefix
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

JAX_PYTHON := $(VENV)-jax/bin/python
JAX_PIP := $(BIN)/python -m pip --python $(JAX_PYTHON)
JAX_GROUP ?= $(if $(shell command -v nvidia-smi),jax-cuda,jax)

$(VENV)-jax/$(JAX_GROUP).group: pyproject.toml | $(VENV)/build.group
	$(PYTHON) -m venv --without-pip $(VENV)-jax
	$(JAX_PIP) install --quiet --group $(JAX_GROUP)
	$(JAX_PIP) install --quiet --no-deps --group with-flax
	touch $@

test-jax: $(VENV)-jax/$(JAX_GROUP).group prefix
	$(JAX_PIP) install --quiet --no-deps --no-build-isolation -Cbuild-dir=$(abspath $(BUILD))/jax \
	  -Ccmake.define.IOATTN_PREFIX=$(abspath $(BUILD))/prefix ./ioattn-jax
	$(JAX_PYTHON) -m pytest tests/jax $(PYTEST_FLAGS)

# These two builds have no GPU back end.
test-asan test-neon: override export IOATTN_REQUIRE_GPU = 0

# Every test, in bfloat16 and float32. The other dtypes and the baseline differ in how they read and
# write tensors, and so run the tests of that.
ASAN_OMITTED := */baseline_*:*/avx*_float16:*/avx*_float64:*/avx512_bfloat16
ASAN_TENSORS := Layouts.*/baseline_float16:Layouts.*/avx2_float64:CacheUse.Layouts/*
# Each filter gets a process. The tests of one dtype stay together, as they share their references.
ASAN_FILTERS ?= '*_bfloat16-$(ASAN_OMITTED)' '-*_bfloat16:$(ASAN_OMITTED)' '$(ASAN_TENSORS)'

test-asan: $(VENV)/build.group
	$(CONFIGURE) -S . -B $(BUILD)/asan -DIOATTN_BUILD_TESTS=ON -DIOATTN_BUILD_CUDA=OFF \
	  -DCMAKE_BUILD_TYPE=None -DCMAKE_UNITY_BUILD=ON \
	  -DCMAKE_CXX_FLAGS='-O1 -g1 -fsanitize=address,undefined -fno-sanitize-recover=all'
	$(BIN)/cmake --build $(BUILD)/asan -j $(JOBS)
	printf '%s\n' $(ASAN_FILTERS) | xargs -P 2 -I {} env OMP_WAIT_POLICY=passive \
	  $(BUILD)/asan/tests/cpp/ioattn_tests --gtest_brief=1 --gtest_filter={}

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

# After this, lint installs nothing, and so may run beside the tests.
tools: $(VENV)/test.group $(VENV)/lint.group $(VENV)-jax/$(JAX_GROUP).group

lint-jax: $(VENV)/lint.group $(VENV)-jax/$(JAX_GROUP).group
	$(BIN)/mypy --python-executable $(JAX_PYTHON) --cache-dir $(BUILD)/mypy-jax ioattn-jax/ioattn_jax
	$(BIN)/clang-tidy --quiet ioattn-jax/ffi/handlers.cpp -- -std=c++20 -Iinclude \
	  -isystem $$(echo $(VENV)-jax/lib/*/site-packages/jaxlib/include)

lint: $(VENV)/lint.group lint-jax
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
