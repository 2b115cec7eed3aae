PYTHON ?= python3
BIN := .venv/bin
READY := .venv/.dev-installed
DEMO_MODEL := HuggingFaceTB/SmolLM2-135M-Instruct

.PHONY: demo test test-engines test-trainers test-deployed test-gpu engine bench lint lock

demo: .venv/.local-installed
	$(BIN)/endstop generate $(DEMO_MODEL) --input examples/prompts.jsonl \
		--output build/demo.jsonl --overwrite --greedy --max-tokens 48 --stop ', 12'
	@$(BIN)/python examples/show_completions.py build/demo.jsonl

test: lint
	OMP_NUM_THREADS=1 $(BIN)/pytest --numprocesses 2 --dist loadfile

# The engines' environments are cached in $ENDSTOP_ENGINE_CACHE, or ~/.cache/endstop/engines.
# The two that take minutes are built side by side.
test-engines: $(READY)
	echo vllm sglang | xargs -n1 -P2 $(BIN)/python testbed/install.py
	OMP_NUM_THREADS=1 $(BIN)/pytest tests/engines --numprocesses 2 --dist loadfile --timeout 1800

# Each trainer's own rollout code. What it needs beyond .venv is cached with the engines.
test-trainers: $(READY)
	OMP_NUM_THREADS=1 $(BIN)/pytest tests/trainers --numprocesses 2 --dist loadfile --timeout 1800

# Older engines and routers, which take longer to build than CI has.
test-deployed: $(READY)
	OMP_NUM_THREADS=1 $(BIN)/pytest tests/deployed --timeout 3600

# The CUDA kernels and the engine against the references, and then their speed, even if a check
# failed. With no GPU they run in Triton's interpreter. GPU_PYTHON=python3 installs nothing.
test-gpu: $(if $(GPU_PYTHON),,$(READY))
	python='$(or $(GPU_PYTHON),$(BIN)/python)'; \
	export OMP_NUM_THREADS=1 HF_HUB_OFFLINE=1 PYTHONPATH="$(CURDIR)/src$${PYTHONPATH:+:$$PYTHONPATH}"; \
	export TRITON_INTERPRET=$$("$$python" -c 'import torch; print(int(not torch.cuda.is_available()))'); \
	"$$python" -m pytest tests/gpu --confcutdir tests/gpu; checks=$$?; \
	"$$python" -u -m benchmarks.gpu && exit $$checks

ENGINE ?= vllm
MODEL ?= probe
PORT ?= 8000
engine: $(READY)
	exec $(BIN)/python -m testbed $(if $(filter-out 0,$(PLUGIN)),--plugin) '$(ENGINE)' '$(MODEL)' '$(PORT)' $(ARGS)

# Each benchmark times its peers in the same run. Leave the machine idle. The first three have
# targets. The first run builds llama.cpp for this CPU, which needs cmake and g++.
bench: $(READY)
	$(BIN)/python -m benchmarks.sampler
	$(BIN)/python -m benchmarks.engine
	$(BIN)/python -m benchmarks.server
	$(BIN)/python -m benchmarks.jobs
	$(BIN)/python -m benchmarks.client
	$(BIN)/python -m benchmarks.stalls
	PYTHONPATH=src "$$($(BIN)/python testbed/install.py vllm)/bin/python" -m benchmarks.stop_matcher
	$(BIN)/python -m benchmarks.plugins
	$(BIN)/python -m benchmarks.http_libraries
	$(BIN)/python -m benchmarks.sessions
	$(BIN)/python -m benchmarks.grammars
	$(BIN)/python -m benchmarks.audit

lint: $(READY)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-logo

# Records the versions now in .venv. Upgrade there first.
lock:
	$(BIN)/pip freeze --exclude-editable | sed 's/+cpu$$//' > constraints.txt

# The stem is the extra to install.
.venv/.%-installed: pyproject.toml constraints.txt
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "Endstop needs Python 3.11 or later: make PYTHON=python3.11")'
	test -x $(BIN)/pip || $(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --constraint constraints.txt --editable '.[$*]'
	touch $@
