# Real models and tools in the lab. These need root and a network, and are not part of `make test`.
EX := build/examples
TORCH := containers/transformers-serve/requirements.txt
MODEL_sst2 := distilbert/distilbert-base-uncased-finetuned-sst-2-english
MODEL_llm := HuggingFaceTB/SmolLM2-135M-Instruct
SNAPSHOT := import sys, huggingface_hub as hub; print(hub.snapshot_download(sys.argv[1], \
	cache_dir=sys.argv[2], allow_patterns=["*.json", "*.txt", "model.safetensors"]))
EXAMPLE := PATH="$(abspath $(BIN)):$$PATH" sh

.PHONY: example-sst2 example-sst2-offered example-llm example-llama.cpp example-paper
.PHONY: example-choice example-inspect example-pass-at-k

example-paper: .venv/runtime
	$(BIN)/python examples/paper/review.py

ifneq ($(filter example-sst2 example-sst2-offered,$(MAKECMDGOALS)),)
ifneq ($(shell test -f "$(DATA)" && echo found),found)
$(error name the SST-2 validation set, as rows of text, tab, label: make example-sst2 DATA=path)
endif
endif

example-sst2: .venv/runtime $(EX)/sst2.sif $(EX)/sst2.weights $(EX)/transformers-serve.venv/ready
	$(EXAMPLE) examples/sst2/compare.sh $(EX) "$(DATA)"

example-sst2-offered: .venv/runtime $(EX)/sst2.sif $(EX)/sst2.weights
	$(EXAMPLE) examples/sst2/offered.sh $(EX) "$(DATA)"

example-llm: .venv/runtime $(EX)/llm.weights \
		$(foreach name,transformers-serve lm-eval inspect,$(EX)/$(name).sif $(EX)/$(name).venv/ready)
	$(EXAMPLE) examples/llm/compare.sh $(EX)

SMOLLM2 := .venv/runtime $(EX)/llama-cpp-python.sif $(EX)/smollm2.gguf

example-choice: $(SMOLLM2) $(EX)/lm-eval.sif $(EX)/tokenizer
	$(EXAMPLE) examples/llm/compare_items.sh $(EX) choice

example-inspect: $(SMOLLM2) $(EX)/inspect.sif $(EX)/sandbox.sif
	$(EXAMPLE) examples/llm/compare_items.sh $(EX) judged shell

example-pass-at-k: $(SMOLLM2) $(EX)/sandbox.sif
	$(EXAMPLE) examples/pass-at-k/play.sh $(EX)

$(EX)/llama-cpp-python/bin/python:
	micromamba create --quiet --yes --prefix $(abspath $(EX))/llama-cpp-python --override-channels \
		--channel conda-forge python=3.11 llama-cpp-python=0.3.16 'llama.cpp=6191=cpu*'

$(EX)/llama-cpp-python.sif: containers/llama-cpp-python/run | $(EX)/llama-cpp-python/bin/python .venv/runtime
	cp $< $(EX)/llama-cpp-python
	$(BIN)/heldout build $(EX)/llama-cpp-python -o $@

$(EX)/sandbox.sif: containers/sandbox/run | .venv/runtime
	mkdir -p $(EX)
	$(BIN)/heldout build containers/sandbox -o $@

# The tokenizer's files alone, from the snapshot that the GGUF was made of.
$(EX)/tokenizer: | $(EX)/smollm2.gguf
	mkdir -p $@.partial
	cp $(EX)/hub/models--$(subst /,--,$(MODEL_llm))/snapshots/*/*.json $@.partial
	mv $@.partial $@

# The same build of llama.cpp that `test-servers` uses.
LLAMA := build/servers/llama

example-llama.cpp: .venv/runtime $(EX)/llama.cpp.tar $(EX)/smollm2.gguf
	$(EXAMPLE) examples/llama.cpp/compare.sh $(EX) $(LLAMA)/bin/llama-server

$(EX)/llama.cpp.tar: examples/llama.cpp/make_archive.py $(LLAMA)/installed | .venv/runtime
	mkdir -p $(EX)
	$(BIN)/python $< $(LLAMA) $@

$(EX)/smollm2.gguf: examples/llama.cpp/write_gguf.py examples/llama.cpp/requirements.txt
	$(PYTHON) -m venv --clear $(EX)/gguf.venv
	$(EX)/gguf.venv/bin/pip install --quiet --no-compile -r $(word 2,$^)
	$(EX)/gguf.venv/bin/python $< $(MODEL_llm) $(EX)/hub $@

$(EX)/sst2.sif: $(wildcard examples/sst2/model/*) $(TORCH) | .venv/runtime
	mkdir -p $(EX)
	$(BIN)/heldout build examples/sst2/model --requirements $(TORCH) -o $@

$(EX)/lm-eval.sif: $(wildcard containers/lm-eval/*.py)
$(EX)/inspect.sif: $(wildcard containers/inspect/*.py)
$(EX)/%.sif: containers/%/run containers/%/requirements.txt | .venv/runtime
	mkdir -p $(EX)
	$(BIN)/heldout build containers/$* --requirements containers/$*/requirements.txt -o $@

# The same packages outside any image, for the scores without heldout.
$(EX)/%.venv/ready: containers/%/requirements.txt
	$(PYTHON) -m venv --clear $(@D)
	$(@D)/bin/pip install --quiet --no-compile -r $<
	touch $@

# A link to the snapshot folder, as the Hugging Face client leaves it.
$(EX)/%.weights: | $(EX)/transformers-serve.venv/ready
	$(EX)/transformers-serve.venv/bin/python -c '$(SNAPSHOT)' $(MODEL_$*) $(abspath $(EX))/hub >$@.path
	ln -sfn "$$(cat $@.path)" $@
