PYTHON ?= python3
BIN := .venv/bin
READY := .venv/.ready-dev
PYTEST := $(BIN)/python -m pytest -q -n auto --durations=12
# Outside the checkout: the files are PyTorch's.
UPSTREAM_TESTS ?= $(or $(XDG_CACHE_HOME),$(HOME)/.cache)/torch-custom/pytorch-2.6.0-tests
export GPU_COMPILERS ?= $(or $(XDG_CACHE_HOME),$(HOME)/.cache)/torch-custom/gpu-compilers
OCLGRIND_ICD ?= /usr/lib/oclgrind/liboclgrind-rt-icd.so

# Idle OpenMP threads that spin would starve the other test processes.
test test-slow test-verify-binding test-verify-others test-asan test-intel-gpu test-pocl-cpu test-pocl-gpu test-oclgrind test-rusticl test-rusticl-arithmetic test-limits upstream upstream-ci: export OMP_WAIT_POLICY = PASSIVE

.PHONY: test-verify test-verify-binding test-verify-others test-asan test-intel-gpu test-pocl-cpu test-pocl-gpu test-gpus test-rusticl test-rusticl-arithmetic record-gpu-figures
.PHONY: demo test test-slow test-runtimes test-oclgrind test-limits lint bench publish-bench gate gate-ci upstream upstream-ci status setup

demo: .venv/.ready-demo
	$(BIN)/python examples/demo.py
	$(BIN)/python examples/generate.py

setup: $(READY)

# The name ends in the extra of pyproject.toml that it installs.
.venv/.ready-%: pyproject.toml setup.py constraints.txt
	$(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --quiet $(PIP_FLAGS) --constraint constraints.txt --editable '.[$*]'
	$(BIN)/torch-custom info
	touch $@

test: $(READY)
	$(PYTEST) -m 'not slow'

test-slow: $(READY)
	$(PYTEST) -m slow

# The other runtime and the other schedule. Needs PoCL, which is slow to compile: fewer examples.
test-runtimes: test-intel-gpu test-pocl-cpu test-pocl-gpu

test-intel-gpu: $(READY)
	TORCH_CUSTOM_DEVICES=intel TORCH_CUSTOM_SCHEDULE=gpu TEST_EXAMPLES=10 $(PYTEST) -m kernels

test-pocl-cpu: $(READY)
	TORCH_CUSTOM_DEVICES=pocl TORCH_CUSTOM_SCHEDULE=cpu TEST_EXAMPLES=3 $(PYTEST) -m 'kernels or runtime'

test-pocl-gpu: $(READY)
	TORCH_CUSTOM_DEVICES=pocl TORCH_CUSTOM_SCHEDULE=gpu TEST_EXAMPLES=3 $(PYTEST) -m kernels

# tests/conftest.py fails any test during which the simulator reports something. Its
# work-groups and local memory are those of the smallest GPU that we support.
test-oclgrind: $(READY)
	mkdir -p build && echo $(OCLGRIND_ICD) > build/oclgrind.icd && : > build/simulated
	set -e; for schedule in gpu cpu; do \
		OCL_ICD_VENDORS=$(CURDIR)/build/oclgrind.icd OCLGRIND_DATA_RACES=1 OCLGRIND_NUM_THREADS=1 \
		OCLGRIND_MAX_WGSIZE=64 OCLGRIND_LOCAL_MEM_SIZE=16384 \
		TORCH_CUSTOM_DEVICES=oclgrind TORCH_CUSTOM_SCHEDULE=$$schedule TEST_EXAMPLES=4 \
		TEST_KERNEL_RECORD=build/simulated $(PYTEST) -m 'kernels and not large'; \
	done
	$(BIN)/python tests/unsimulated_kernels.py build/simulated

# Every hit is planned again in Python, and compared with the cached plan.
test-verify: test-verify-binding test-verify-others

test-verify-binding: $(READY)
	TORCH_CUSTOM_REPLAY=verify $(PYTEST) -m 'not slow' tests/torch_ext

test-verify-others: $(READY)
	TORCH_CUSTOM_REPLAY=verify $(PYTEST) -m 'not slow' --ignore tests/torch_ext

# The C++ is built with AddressSanitizer, in a cache of its own. Python was not, so the library is preloaded,
# with the C++ runtime whose exceptions it intercepts. Python and the OpenCL runtimes leak by design at exit,
# and the runtimes set signal stacks of their own.
# One test is left out, because it runs wrong plans on purpose, and the sanitizer stops those.
NATIVE_TESTS := $(addprefix tests/torch_ext/test_,allocator.py autocast.py device.py exchange.py graphs.py \
	plan_fuzzer.py profiler.py readback.py replay.py transfers.py) tests/backend/test_runtime.py tests/matmul/test_packed_weights.py
test-asan: $(READY)
	TORCH_CUSTOM_CACHE_DIR=$(CURDIR)/build/asan CXX="g++ -fsanitize=address -fno-omit-frame-pointer -g1" \
		LD_PRELOAD="$$(g++ -print-file-name=libasan.so) $$(g++ -print-file-name=libstdc++.so)" \
		ASAN_OPTIONS=detect_leaks=0:allocator_may_return_null=1:use_sigaltstack=0 $(PYTEST) --capture=sys \
		-m 'not slow' -k 'not leaves_out_any_field' $(NATIVE_TESTS)

$(GPU_COMPILERS)/.ready: .ci/gpu-compilers | $(READY)
	PYTHON=$(BIN)/python .ci/gpu-compilers $(GPU_COMPILERS)
	touch $@

# Needs no GPU, and runs no kernel.
test-gpus: $(GPU_COMPILERS)/.ready
	$(BIN)/python -m pytest -q -o pythonpath="tests tests/gpus" tests/gpus/planted_faults.py
	$(BIN)/python tests/gpus/list_launches.py
	$(BIN)/python tests/gpus/compile_kernels.py check --seed "$$(git rev-parse HEAD 2> /dev/null)"

# A third implementation, whose compiler is that of Mesa's GPU drivers. Needs Debian's libclc-15.
$(BIN)/python-on-rusticl: $(GPU_COMPILERS)/.ready | $(READY)
	ln -sf $(CURDIR)/.ci/python-on-rusticl $@

test-rusticl: $(BIN)/python-on-rusticl
	$(BIN)/python-on-rusticl -m custom_gate run --profile ci --suite indexing \
		--json gate-results/rusticl.json --junit gate-results/rusticl.xml

test-rusticl-arithmetic: $(BIN)/python-on-rusticl
	$(BIN)/python-on-rusticl -m pytest -q tests/torch_ext/test_diagnostics.py -k every_self_test

record-gpu-figures: $(GPU_COMPILERS)/.ready
	$(BIN)/python tests/gpus/compile_kernels.py record

# What takes too long or too much memory for CI.
test-limits: $(READY)
	TEST_WITHOUT_FLOAT64=1 TORCH_CUSTOM_SCHEDULE=gpu TEST_EXAMPLES=20 $(PYTEST) -m kernels -rs
	TEST_HUGE=1 TEST_SOAK_STEPS=10000 $(BIN)/python -m pytest -q tests/torch_ext/test_reliability.py
	TEST_INTERRUPTS=10000 $(BIN)/python -m pytest -q tests/torch_ext/test_interrupts.py

lint: $(READY)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache --no-logo
	$(BIN)/python tests/lint_ops.py

# BENCHMARKS names some of them. OpenVINO goes in without its dependencies, which include its telemetry.
bench: $(READY)
	$(BIN)/python -m pip install --quiet --constraint constraints.txt --editable '.[bench]'
	$(BIN)/python -m pip install --quiet --constraint constraints.txt --no-deps openvino
	$(BIN)/python bench/run.py $(BENCHMARKS)

publish-bench: $(READY)
	$(BIN)/python bench/publish.py build/bench.json

gate: $(READY)
	$(BIN)/custom-gate run

gate-ci: $(READY)
	$(BIN)/custom-gate run --profile ci
	$(BIN)/custom-gate status --check STATUS.md

$(UPSTREAM_TESTS):
	.ci/upstream-tests $@

upstream: $(READY) $(UPSTREAM_TESTS)
	$(BIN)/custom-gate upstream --tests $(UPSTREAM_TESTS)

upstream-ci: $(READY) $(UPSTREAM_TESTS)
	$(BIN)/custom-gate upstream --tests $(UPSTREAM_TESTS) --files test_indexing,test_scatter_gather_ops

status: $(READY)
	$(BIN)/custom-gate status STATUS.md
