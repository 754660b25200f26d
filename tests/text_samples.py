"""Tiny random text models with a tokenizer of whole words, and tables of texts that they can tell apart."""

import json
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from safetensors.torch import save_file
from tokenizers import Tokenizer, models, normalizers, pre_tokenizers, processors
from transformers import AutoConfig, AutoModel, PreTrainedTokenizerFast

SIGNS = {"fruit": ["apple", "pear"], "animal": ["cat", "dog"], "city": ["rome", "oslo"]}
FILLERS = [*"abcdefghijklmnop"]
WORDS = [*(word for words in SIGNS.values() for word in words), *FILLERS, "query", ":"]
WINDOW = 24
_SPECIAL = {"pad_token": "[PAD]", "unk_token": "[UNK]", "cls_token": "[CLS]", "sep_token": "[SEP]"}
_SIZES = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}


def needs_text_export():
    if torch.__version__ < "2.11":
        pytest.skip("this torch cannot export a text model")


def tiny_backbone(folder, kind="bert", **settings):
    """Save a random model that reads ``WINDOW`` tokens at once, and return the folder's name."""
    is_decoder = kind in ("gpt2", "llama")
    vocabulary = {word: at for at, word in enumerate([*_SPECIAL.values(), *WORDS])}
    tokenizer = Tokenizer(models.WordLevel(vocabulary, "[UNK]"))
    tokenizer.normalizer = normalizers.Lowercase()
    tokenizer.pre_tokenizer = pre_tokenizers.Whitespace()
    if not is_decoder:
        tokenizer.post_processor = processors.BertProcessing(("[SEP]", 3), ("[CLS]", 2))
    special = {"unk_token": "[UNK]", "eos_token": "[SEP]"} if is_decoder else _SPECIAL
    PreTrainedTokenizerFast(tokenizer_object=tokenizer, model_max_length=WINDOW, **special).save_pretrained(
        folder
    )
    sizes = _SIZES | {
        "intermediate_size": 16,
        "max_position_embeddings": WINDOW + 2,
        "initializer_range": 0.2,
    }
    tokens = {"vocab_size": len(vocabulary), "pad_token_id": 0, "bos_token_id": 2, "eos_token_id": 3}
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        AutoModel.from_config(AutoConfig.for_model(kind, **sizes | tokens | settings)).save_pretrained(folder)
    return str(folder)


def tiny_sentence_model(folder, pooling=None, dense=False, prompt=None):
    """Save a tiny model with the files that sentence-transformers adds."""
    tiny_backbone(folder)
    parts = {"": "Transformer", "1_Pooling": "Pooling"} | ({"2_Dense": "Dense"} if dense else {})
    parts["3_Normalize"] = "Normalize"
    files = {
        "modules.json": [
            {"path": path, "type": f"sentence_transformers.models.{it}"} for path, it in parts.items()
        ],
        "1_Pooling/config.json": pooling or {"pooling_mode_mean_tokens": True},
    }
    if prompt:
        files["config_sentence_transformers.json"] = {
            "prompts": {"own": prompt},
            "default_prompt_name": "own",
        }
    if dense:
        files["2_Dense/config.json"] = {
            "in_features": 16,
            "out_features": 12,
            "activation_function": "torch.nn.Tanh",
        }
    for name, content in files.items():
        Path(folder, name).parent.mkdir(exist_ok=True)
        Path(folder, name).write_text(json.dumps(content))
    if dense:
        weight = torch.randn(12, 17, generator=torch.Generator().manual_seed(0)) / 4
        tensors = {"linear.weight": weight[:, :16].clone(), "linear.bias": weight[:, 16].clone()}
        save_file(tensors, Path(folder, "2_Dense", "model.safetensors"))
    return str(folder)


def text_table(rows=90, seed=0, longest=8):
    """Return distinct texts of filler words, in which about every other word gives the label away."""
    random = np.random.default_rng(seed)
    labels = {}
    while len(labels) < rows:
        label = list(SIGNS)[len(labels) % len(SIGNS)]
        count = random.integers(2, longest // 2 + 1)
        words = [*random.choice(FILLERS, count), *random.choice(SIGNS[label], count)]
        labels[" ".join(random.permutation(words))] = label
    return pd.DataFrame({"text": list(labels), "label": list(labels.values())})
