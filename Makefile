# Each target creates .venv when it is missing. Set PYTHON to choose the interpreter.
PYTHON ?= python$(shell cat .python-version)
BIN := .venv/bin

.PHONY: reproduce install lab test peers notebooks

reproduce: .venv/installed
	$(BIN)/aegis reproduce

install: .venv/installed

# JupyterLab serves the whole checkout, so that the notebooks' links reach docs/.
lab: .venv/lab-installed
	$(BIN)/jupyter lab --LabApp.default_url=/lab/tree/notebooks/00_overview.ipynb

# The notebooks are checked one at a time, since kernels that start together can pick the same port.
test: .venv/installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	OMP_NUM_THREADS=1 $(BIN)/pytest -n auto --maxprocesses 4 --dist loadfile --no-loadscope-reorder
	$(BIN)/pytest --nbval notebooks

# The libraries that the standard profile checks and times us against.
# torchattacks pins an old requests and asks for torchvision, and needs neither.
peers: .venv/installed
	$(BIN)/pip install --constraint requirements.txt --editable ".[peers]"
	$(BIN)/pip install --no-deps torchattacks==3.5.1

# Refresh the committed notebooks' outputs, and figures/, from results/.
notebooks: .venv/installed
	$(BIN)/aegis figures .
	cp executed/*.ipynb notebooks/

.venv/installed: requirements.txt pyproject.toml
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --requirement requirements.txt
	$(BIN)/pip install --no-deps --editable .
	touch $@

.venv/lab-installed: .venv/installed
	$(BIN)/pip install --constraint requirements.txt --editable ".[lab]"
	touch $@
