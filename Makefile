# Each target installs what it needs: Python packages into .venv, and Debian packages with apt.
PYTHON ?= python3
VENV := .venv
BIN := $(VENV)/bin
TORCH := torch==2.13.0
HAS_TORCH := $(VENV)/.$(subst ==,-,$(TORCH))
TORCH_INDEX := https://download.pytorch.org/whl/cpu
APT := $(if $(filter 0,$(shell id -u)),,sudo) env DEBIAN_FRONTEND=noninteractive apt-get -qq
DEBIAN := debian-archive-keyring mosquitto gcc g++ libc6-dev gcc-arm-none-eabi libnewlib-arm-none-eabi qemu-system-arm gdb-multiarch \
	openssh-client openssh-server openssl systemd mtools chromium \
	gcc-riscv64-unknown-elf picolibc-riscv64-unknown-elf qemu-system-misc cmake ninja-build libmbedtls-dev qemu-user \
	gcc-arm-linux-gnueabihf libc6-dev-armhf-cross gcc-arm-linux-gnueabi libc6-dev-armel-cross \
	$(if $(shell command -v npm),,npm)
DEBIAN_FOR_BOOTING := qemu-system-x86 mmdebstrap uidmap fakeroot e2fsprogs mtools socat openssh-client
BENCHMARK := $(BIN)/python benchmarks/
benchmarks = for name in $(1); do $(BENCHMARK)$$name.py || exit; done
export ORT_DISABLE_TELEMETRY := 1
# Compiling only the modules that get imported is minutes quicker than having pip compile them all.
unexport PYTHONDONTWRITEBYTECODE
export PATH := $(PATH):/usr/sbin
export PICO_SDK_PATH ?= $(CURDIR)/$(VENV)/pico/usr/src/pico-sdk

.PHONY: demo test test-system test-cluster lint bench bench-papers bench-more tools debian

demo: $(VENV)/.demo
	$(BIN)/python examples/digits/prepare.py
	$(BIN)/tierfed emulate examples/digits/job.toml --out runs/demo --transport mqtt --overwrite

test: tools
	$(BIN)/pytest -q -n 3 --dist worksteal

# It boots a Debian in QEMU, and so is too slow for CI.
test-system: $(VENV)/.dev test-cluster
	@$(MAKE) --no-print-directory debian DEBIAN="$(DEBIAN_FOR_BOOTING)"
	$(BIN)/pytest -v --timeout 3600 tests/booted

test-cluster: $(VENV)/.dev $(VENV)/.rabbitmq
	$(BIN)/pytest -v --timeout 900 tests/cluster

lint: $(if $(filter test,$(MAKECMDGOALS)),tools,$(VENV)/.dev)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/python scripts/style.py
	$(BIN)/mypy
	$(BIN)/lint-imports

# The figures in the README. docs/benchmarks.md says where the data sets come from.
bench: tools
	$(BENCHMARK)datasets.py har bearings spoken_digits mnist
	$(BENCHMARK)field.py --only bearings speech mnist-one
	$(call benchmarks,race activity spoken sleep flower large firmware)

bench-papers: $(VENV)/.dev
	$(call benchmarks,selection mnist)

bench-more: tools
	$(BENCHMARK)datasets.py har bearings spoken_digits mnist heart cifar10
	$(BENCHMARK)field.py --baselines
	$(call benchmarks,choices faults robustness noise drift finetune frozen architectures)
	$(call benchmarks,memory exporting microcontrollers small_models scale kills growth aarch64)

# apt and pip work side by side.
tools: | $(BIN)/pip
	@$(MAKE) --no-print-directory -j 3 $(VENV)/.dev $(VENV)/.tflite-runtime debian $(VENV)/.cloud-init \
		$(VENV)/.pico $(VENV)/.rp2040js $(BIN)/nginx

debian:
	@missing=$$(for name in $(DEBIAN); do dpkg-query -W -f '$${Status}' $$name 2>/dev/null | grep -q 'ok installed' || echo $$name; done); \
	[ -z "$$missing" ] || { $(APT) update && $(APT) install -y --no-install-recommends $$missing; }

# Unpacked, not installed: an installed cloud-init would set this machine up anew at its next boot.
$(VENV)/.cloud-init: | debian $(BIN)/pip
	apt-cache show cloud-init >/dev/null 2>&1 || $(APT) update
	cd $(VENV) && apt-get -qq download cloud-init && dpkg-deb -x cloud-init_*.deb cloud-init && rm cloud-init_*.deb
	touch $@

# It waits for cloud-init only because that sees to apt's lists.
$(VENV)/.pico: scripts/unpack_pico_tools.sh | $(VENV)/.cloud-init
	sh $< $(VENV)
	touch $@

# Installed, nginx would start to serve on every interface.
$(BIN)/nginx: | $(VENV)/.cloud-init
	cd $(VENV) && apt-get -qq download nginx && dpkg-deb -x nginx_*.deb nginx && rm nginx_*.deb
	cp $(VENV)/nginx/usr/sbin/nginx $@

$(VENV)/.rabbitmq: scripts/unpack_rabbitmq.sh | $(BIN)/pip
	apt-cache show rabbitmq-server >/dev/null 2>&1 || $(APT) update
	sh $< $(VENV)
	touch $@

$(VENV)/.rp2040js: | debian $(BIN)/pip
	npm install --silent --prefix $(VENV) --no-save --no-audit --no-fund --no-update-notifier --ignore-scripts rp2040js@1.4.1
	touch $@

$(BIN)/pip:
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "tierfed needs Python 3.11 or later: make PYTHON=python3.11")'
	@$(PYTHON) -c 'import ensurepip' 2>/dev/null || { $(APT) update && $(APT) install -y python3-venv; }
	$(PYTHON) -m venv $(VENV)

# On Linux, PyPI's torch brings gigabytes of CUDA. PyTorch's index is asked for the CPU build only if pip has none.
$(HAS_TORCH): | $(BIN)/pip
ifeq ($(shell uname -s),Linux)
	$(BIN)/pip install -q --no-compile --no-deps $(TORCH)+cpu 2>/dev/null || \
		$(BIN)/pip install -q --no-compile --no-deps --index-url $(TORCH_INDEX) $(TORCH)+cpu
endif
	touch $@

$(VENV)/.demo $(VENV)/.dev: $(VENV)/.%: pyproject.toml $(HAS_TORCH)
	$(BIN)/pip install -q --no-compile $(TORCH) -e '.[$*]'
	touch $@

# The older TFLite runtime that 32-bit boards have. It needs NumPy 1, so the tests run it from a venv of its own.
# It was never built for Python 3.12 or later.
$(VENV)/.tflite-runtime: | $(BIN)/pip
	$(BIN)/python -m venv --without-pip $(VENV)/tflite-runtime
	$(BIN)/pip --python $(VENV)/tflite-runtime/bin/python install -q msgspec \
		"tflite-runtime==2.14.0; python_version == '3.11'" "numpy<2; python_version == '3.11'"
	touch $@
