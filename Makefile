PYTHON ?= python3
BIN := .venv/bin
export ORT_DISABLE_TELEMETRY := 1
export OPENVINO_TELEMETRY_OPTOUT := 1

.PHONY: install demo test lint bench real verdicts graphs soak fuzz gpu

install: .venv/installed

.venv/installed: pyproject.toml
	$(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --quiet --editable '.[dev]'
	touch $@

demo: install
	@PATH="$(CURDIR)/$(BIN):$$PATH" benchfleet demo
	@echo "To have benchfleet on your PATH: . $(BIN)/activate"

# The tests start hundreds of processes, which should not each compile the source again.
test: install
	$(BIN)/python -m compileall -q coordinator protocol agent
	$(BIN)/pytest -q -n 3

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/mypy deploy examples/plugin/benchfleet_reference
	$(BIN)/lint-imports

bench: export ONNXRUNTIME_HEADERS ?= $(CURDIR)/.tools/onnxruntime-cpp
bench: install
	$(BIN)/python -m pip install --quiet distributed polygraphy torch==2.13.0 safetensors --editable '.[openvino,litert]'
	[ -d $(ONNXRUNTIME_HEADERS) ] || micromamba create --quiet --yes --no-deps --prefix $(ONNXRUNTIME_HEADERS) --channel conda-forge onnxruntime-cpp=1.24
	PYTHONPATH=$(CURDIR)/tests $(BIN)/python benchmarks/run.py $(ONLY)

real: install
	$(BIN)/python -m pip install --quiet torch==2.13.0 transformers scikit-image polygraphy onnx-ir --editable '.[openvino]'
	PYTHONPATH=$(CURDIR)/tests $(BIN)/python benchmarks/real.py $(ONLY)

verdicts: install
	$(BIN)/python -m pip install --quiet torch==2.13.0 safetensors
	PYTHONPATH=$(CURDIR)/tests $(BIN)/python benchmarks/verdicts.py $(TIMES)

graphs: install
	PYTHONPATH=tests $(BIN)/python benchmarks/graphs.py

soak: install
	$(BIN)/python -m compileall -q coordinator protocol agent
	unshare --map-root-user --mount $(BIN)/python tests/soak.py $(or $(FAULTS),2000) $(or $(SEED),0)

fuzz: install
	BENCHFLEET_FUZZ=$(or $(FUZZ),40) $(BIN)/pytest -q -m '' tests/formats/test_parsers_fuzzed.py

# With the Python that has the GPU's libraries, as it is: nothing is installed.
gpu: export PYTHONPATH := $(CURDIR)/coordinator:$(CURDIR)/protocol:$(CURDIR)/agent$(if $(PYTHONPATH),:$(PYTHONPATH))
gpu:
	$(PYTHON) -m pytest -q -rs -m gpu $(PYTEST_FLAGS)
	$(PYTHON) benchmarks/gpu.py
