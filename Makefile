PYTHON ?= python3
BIN := .venv/bin

.PHONY: run test test-models test-browser test-tosa lint docs bench accuracy refit test-accuracy

run: .venv/.package
	$(BIN)/python examples/decoder_block.py

test: .venv/.test
	$(BIN)/python -m pytest --numprocesses auto --maxprocesses 8 --dist worksteal

# Downloads MiniLM and SmolLM2, and compares with transformers.
test-models: .venv/.test .venv/.models
	$(BIN)/python -m pytest -m models

# Needs chromium on PATH.
test-browser: .venv/.test .venv/.browser
	$(BIN)/python -m pytest -m browser

# A seeded sample of Arm's generated tests, judged by Arm's reference model and checker.
test-tosa: .venv/.package .tosa/installed
	$(BIN)/python -m benchmarks.tosa --variants 1 --each 3

lint: .venv/.test .venv/.lint
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# Times npusim beside its peers, which get an environment of their own in .peers.
bench: .venv/.package
	$(BIN)/python -m benchmarks

# Predicts every measured row, and rewrites the errors in configs/ and docs/accuracy.md. `refit` first fits the targets.
accuracy refit: .venv/.test
	$(BIN)/python -m benchmarks.calibration $(if $(filter refit,$@),--refit)

# Fails if any measured row is no longer predicted as it was.
test-accuracy: .venv/.package
	$(BIN)/python -m benchmarks.calibration --check

# Rewrites the parts of docs/ that are generated from the code.
docs: .venv/.package
	$(BIN)/python docs/generate.py

# Arm's tools pin NumPy and ml_dtypes, so they get an environment of their own.
.tosa/installed: Makefile
	$(PYTHON) -m venv .tosa
	.tosa/bin/python -m pip install --quiet tosa-tools==2026.11.0
	touch $@

.venv/.package: pyproject.toml
	$(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --quiet --upgrade "pip>=25.1"
	$(BIN)/python -m pip install --quiet --editable .
	touch $@

# Each other stamp installs the dependency group of its name.
.PRECIOUS: .venv/.%
.venv/.%: .venv/.package
	$(BIN)/python -m pip install --quiet --group $*
	touch $@
