VENV ?= .venv
RUN := "$(VENV)/bin/python" -m

.PHONY: help demo test test-all test-vllm test-dashboard quick lint bench simulate soak clean host-tools newest-python demo-tools dev-tools
.NOTPARALLEL:

help:
	@echo 'make demo      serve a real model on this machine, kill a rank, and roll an update'
	@echo 'make test      run the tests; hosts need root, and other Pythons micromamba'
	@echo 'make test-all  the same with the further cases of tests/extra.py'
	@echo 'make test-vllm VLLM=PROGRAM  put a real vLLM through faults; needs root'
	@echo 'make test-dashboard [VLLM=PROGRAM]  run every panel on a cluster; needs prometheus'
	@echo 'make quick     run the tests that need no server and no download'
	@echo 'make lint      check style and types'
	@echo 'make bench     measure trtd beside a tuned mpirun, against its targets; needs root'
	@echo 'make simulate  run the state machines under many more seeds, and on 256 hosts'
	@echo 'make soak      put replicas on real hosts through 1,000 faults and changes; needs root'
	@echo 'make clean     remove the virtual environment and what the tools wrote here'
	@echo
	@echo 'Each installs what it needs. VENV=DIR and PYTHON=PROGRAM choose where and with what.'
	@echo 'The tests keep their downloads in $${XDG_CACHE_HOME:-~/.cache}/trtd-tests.'

demo: demo-tools
	@scripts/install-system mpirun
	@scripts/install-system haproxy || echo 'The demo goes on without HAProxy.'
	"$(VENV)/bin/trtctl" demo --tour --replicas 2

test: host-tools newest-python
	$(RUN) tests.lanes

test-all: host-tools newest-python
	$(RUN) tests.lanes --all

test-vllm: host-tools
	$(if $(VLLM),TRTD_TEST_VLLM="$(VLLM)") $(RUN) pytest -v --durations=0 -m vllm tests/vllm

test-dashboard: host-tools
	@command -v prometheus >/dev/null || { echo 'Put the program prometheus on PATH.' >&2; exit 1; }
	$(if $(VLLM),TRTD_TEST_VLLM="$(VLLM)") $(RUN) pytest -v -m dashboard tests/alerts

quick: dev-tools
	$(RUN) tests.lanes --quick

lint: dev-tools
	$(RUN) ruff check .
	$(RUN) ruff format --check .
	$(RUN) mypy
	@if [ -x "$(VENV)/bin/ansible-lint" ] || [ -n "$$CI" ]; then set -x; \
		bin=$$(cd "$(VENV)/bin" && pwd) && cd ansible && PATH="$$bin:$$PATH" ansible-lint --offline; \
	else echo 'ansible/ was not checked: ansible-lint needs Python 3.11 or later.'; fi

bench: host-tools
	@$(RUN) tests.hosts.prepare
	@scripts/install-system bindfs
	$(RUN) benchmarks $(BENCH)

simulate: dev-tools
	$(RUN) tests.simulation --seeds 2000
	$(RUN) tests.simulation --seeds 5 --hosts 256
	$(RUN) tests.simulation --seeds 500 --replicas
	$(RUN) tests.simulation.replicas.scale 256 1024

soak: host-tools
	$(RUN) tests.soak

clean:
	if [ -f "$(VENV)/pyvenv.cfg" ]; then rm -r -- "$(VENV)"; fi
	rm -rf dist .ansible ansible/.ansible .hypothesis .mypy_cache .pytest_cache .ruff_cache
	find trtd tests -name __pycache__ -prune -exec rm -r {} +

host-tools: dev-tools
	@scripts/install-system mpirun
	@[ "$$(id -u)" != 0 ] || scripts/install-system test-hosts

newest-python: dev-tools
	@$(RUN) tests.pythons

demo-tools:
	@scripts/install-venv "$(VENV)" demo

dev-tools:
	@scripts/install-venv "$(VENV)" demo,dev
	@# Or else, where PYTHONDONTWRITEBYTECODE is set, every daemon and command compiles trtd anew.
	@$(RUN) compileall -q trtd
