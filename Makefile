VENV ?= .venv
PYTHON ?= python3
BIN = $(VENV)/bin
PROTO = proto/sim_protocol/v1/simulator.proto
# Stubs from the oldest supported protoc load under every later protobuf.
PROTOC = .venv-stubs/bin/python -m grpc_tools.protoc -Iproto $(PROTO)

.PHONY: demo test test-quick lint stubs bench soak

demo: $(VENV)/.rllib
	$(BIN)/remote-sim train local://CartPole-v1 --stop-return 400

test: $(VENV)/.test
	$(BIN)/python -m pytest -n 4 --dist loadfile --no-loadscope-reorder

# The logic, the vector env and the carriers. It needs neither Ray nor Docker.
test-quick: $(VENV)/.test
	$(BIN)/python -m pytest -n 3 tests/unit tests/integration/test_vector_env.py tests/integration/test_carriers.py

lint: $(VENV)/.test .venv-stubs/.ready
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports
	mkdir -p build/stubs
	$(PROTOC) --python_out=build/stubs --pyi_out=build/stubs --grpc_python_out=build/stubs
	diff -r -x '__*' build/stubs/sim_protocol/v1 sim_protocol/v1 || { echo 'The stubs are stale: run make stubs'; false; }

stubs: .venv-stubs/.ready
	$(PROTOC) --python_out=. --pyi_out=. --grpc_python_out=.

bench: $(VENV)/.bench build/sample-factory build/pufferlib
	for suite in race learning envs relay runner judging training overheads plot; do $(BIN)/python -m benchmarks.$$suite || exit; done

# This rival needs an older NumPy and Gymnasium, so it has a folder of its own.
build/sample-factory: | $(BIN)/python
	$(BIN)/python -m pip install --no-deps --target $@ sample-factory==2.1.1 numpy==1.26.4 gymnasium==0.29.1 \
		signal-slot-mp faster-fifo colorlog threadpoolctl tqdm 'opencv-python-headless<4.11'

# This one pins another torch, which its vector env does not need.
build/pufferlib: | $(BIN)/python
	$(BIN)/python -m pip install --no-deps --target $@ pufferlib-core==3.0.23

soak: $(VENV)/.test
	$(BIN)/python -m benchmarks.soak

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

$(VENV)/.rllib $(VENV)/.test $(VENV)/.bench: $(VENV)/.%: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install -e '.[$*]'
	touch $@

# This protoc has wheels for Python 3.7 to 3.11.
.venv-stubs/.ready:
	$(PYTHON) -m venv .venv-stubs
	.venv-stubs/bin/pip install -q grpcio-tools==1.49.1 'setuptools<80'
	touch $@
