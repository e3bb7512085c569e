PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin

.PHONY: demo test test-nemo nemo-environments environments lint benchmark

demo: $(VENV)/.examples
	$(BIN)/python examples/stable_diffusion.py $(ARGS)

test: $(VENV)/.dev
	$(BIN)/python -m pytest -n auto --maxprocesses 8 --dist worksteal $(ARGS)

nemo-environments: $(VENV)/.dev $(VENV)/nemo2/.installed $(VENV)/nemo3/.installed

environments: nemo-environments $(VENV)/forecasting/.installed

test-nemo: nemo-environments
	NEMO_ENVIRONMENTS=$(abspath $(VENV)) $(BIN)/python -m pytest -n 2 tests/integrations/test_nemo.py $(ARGS)

lint: $(VENV)/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

benchmark: $(VENV)/.benchmarks
	$(BIN)/python -m benchmarks $(ARGS)

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

# NeMo and neuralforecast pin Lightning, so each gets an environment of its own, laid over the main one to share torch.
SITE := -c "import sysconfig; print(sysconfig.get_path('purelib'))"
IN_nemo2 := --no-deps --requirement examples/nemo/requirements-2.txt
IN_nemo3 := "nemo_toolkit[asr]==3.0.0"
IN_forecasting := neuralforecast
$(VENV)/nemo2/.installed: examples/nemo/requirements-2.txt
$(VENV)/nemo3/.installed $(VENV)/forecasting/.installed: $(VENV)/.dev  # so that pip finds torch there
$(VENV)/%/.installed: | $(BIN)/python
	$(BIN)/python -m venv $(@D)
	echo "import site; site.addsitedir('$$($(BIN)/python $(SITE))')" > "$$($(@D)/bin/python $(SITE))/main.pth"
	$(@D)/bin/python -m pip install --quiet $(PIP_FLAGS) $(IN_$*)
	touch $@

# A stamp for each extra that is installed.
$(VENV)/.%: setup.cfg | $(BIN)/python
	$(BIN)/python -m pip install --quiet $(PIP_FLAGS) --editable ".[$*]"
	touch $@
