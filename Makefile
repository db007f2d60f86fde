PYTHON ?= python3
BIN := .venv/bin
READY := .venv/.installed
VLLM_VERSION := 0.36.0
VLLM := build/vllm-$(VLLM_VERSION)

# Most installed files are never imported, so Python compiles on first use instead of pip.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: install demo test test-unit test-gpu test-slow test-vllm benchmark sweep stress lint

install: $(READY)

$(READY): pyproject.toml constraints.txt
	$(PYTHON) -m venv --clear .venv
	$(BIN)/pip install --quiet --no-compile --constraint constraints.txt --editable '.[dev]'
	touch $@

demo: $(READY)
	$(BIN)/shardkit convert EleutherAI/gpt-neo-125m build/demo --tp 2 --force
	$(BIN)/shardkit generate build/demo --prompt "DeepSpeed is"

# The workers and their ranks share the cores, so idle threads must not spin.
test: $(READY)
	OMP_WAIT_POLICY=passive $(BIN)/pytest --numprocesses 2 --dist loadgroup

test-unit: $(READY)
	$(BIN)/pytest tests/unit

test-gpu: $(READY)
	$(BIN)/pytest -m gpu -rP

test-slow: $(READY)
	$(BIN)/pip install --quiet --constraint constraints.txt --editable '.[eval]'
	$(BIN)/pytest -m slow -rP

# vLLM's loaders run on a CPU, so install it without its GPU packages, with the pinned torch.
$(VLLM)/.installed: pyproject.toml constraints.txt
	python$$(cat .python-version) -m venv --clear $(VLLM)
	$(VLLM)/bin/pip install --quiet --no-deps vllm==$(VLLM_VERSION) torchvision==0.29.2
	sed -n 's/^Requires-Dist: //p' $(VLLM)/lib/*/site-packages/vllm-*/METADATA | grep -Ev \
		'extra ==|^(torch|nvidia|nvtx|PyNv|flashinfer|apache-tvm|tilelang|quack|tokenspeed|humming|fastsafe|instanttensor)' \
		> $(VLLM)/requirements.txt
	grep -E '^(torch|transformers)==' constraints.txt >> $(VLLM)/requirements.txt
	$(VLLM)/bin/pip install --quiet --no-warn-conflicts -r $(VLLM)/requirements.txt --editable '.[buckets]'
	touch $@

test-vllm: $(READY) $(VLLM)/.installed
	PYTHON_WITH_VLLM=$(VLLM)/bin/python $(BIN)/pytest -rP tests/integration/vllm_*check.py

benchmark: $(READY)
	$(BIN)/pip install --quiet --constraint constraints.txt --editable '.[benchmarks]'
	! command -v nvidia-smi || $(BIN)/pip install --quiet --editable '.[gpu-benchmarks]'
	$(BIN)/python -m benchmarks.run

stress: $(READY)
	$(BIN)/python -m tools.stress
	$(BIN)/python -m tools.stress_server

sweep: $(READY)
	$(BIN)/python -m tools.sweep docs/model-types.md

lint: $(READY)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
