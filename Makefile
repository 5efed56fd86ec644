PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
# Many tests start a process, and each would compile textmix again.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo test test-slow test-torch test-lowest lint benchmark benchmark-size

demo: $(VENV)/.library
	$(BIN)/textmix demo

test: $(VENV)/.dev
	$(BIN)/pytest -q -n auto --maxprocesses 4 --dist worksteal -m "not slow"

test-slow: $(VENV)/.dev $(VENV)/torch/.ready
	$(BIN)/pytest -q -n auto --maxprocesses 4 --dist worksteal -m slow
	$(VENV)/torch/bin/pytest -q -m slow tests/torch tests/sources/test_tokens.py \
		tests/vocabularies/test_huggingface.py

test-torch: $(VENV)/torch/.ready
	$(VENV)/torch/bin/pytest -q -n 2 --dist worksteal -m "not slow" tests/torch \
		tests/preprocessors/test_chat_templates.py tests/vocabularies/test_huggingface.py

test-lowest: $(VENV)/lowest/.ready
	$(VENV)/lowest/bin/python tests/lowest_versions.py

lint: $(VENV)/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

benchmark: $(VENV)/.dev
	$(BIN)/python -m benchmarks.run --corpora=$(CORPORA) --web=$(WEB)

benchmark-size: $(VENV)/.dev
	$(BIN)/python -m benchmarks.run --only=real_size

$(BIN)/uv:
	$(PYTHON) -m venv $(VENV)
	$(BIN)/python -m pip install --quiet uv

$(VENV)/.library: pyproject.toml | $(BIN)/uv
	$(BIN)/uv pip install --quiet --python $(BIN)/python --editable .
	touch $@

$(VENV)/.dev: pyproject.toml | $(BIN)/uv
	$(BIN)/uv pip install --quiet --python $(BIN)/python --compile-bytecode --editable ".[dev]"
	@# T5's tasks are a test of the SeqIO names. Its own dependencies would bring SeqIO itself.
	$(BIN)/uv pip install --quiet --python $(BIN)/python --no-deps \
		t5==0.9.4 babel editdistance gin-config
	touch $@

# transformers needs an older `tokenizers` than the other tests have.
$(VENV)/torch/.ready: pyproject.toml | $(BIN)/uv
	$(PYTHON) -m venv $(@D)
	$(@D)/bin/python -m pip install --quiet --no-compile torch==2.13.0
	$(BIN)/uv pip install --quiet --python $(@D)/bin/python --editable ".[huggingface]" \
		accelerate boto3 google-cloud-storage hypothesis megatron-core==0.16.1 pytest pytest-xdist \
		torchdata transformers trl==1.20.0
	@# OLMo-core and torchtitan, with only what they import. Their own requirements would bring
	@# CUDA's compilers, and older versions of transformers, datasets and pyarrow.
	$(BIN)/uv pip install --quiet --python $(@D)/bin/python --no-deps \
		ai2-olmo-core==3.0.0 bettermap cached-path dataclass-extensions \
		torchtitan==0.4.0 attn-gym==0.0.17 grain==0.2.18 portpicker spmd_types==0.3.1 \
		torch_checkpointing==0.1.1 torch_remat==0.2.2
	touch $@

$(VENV)/lowest/.ready: pyproject.toml | $(BIN)/uv
	$(BIN)/uv venv --quiet --clear --python $(BIN)/python $(@D)
	$(BIN)/uv pip install --quiet --python $(@D)/bin/python --resolution lowest-direct --editable .
	touch $@
