"""Tiny random transformers models, saved as users save theirs, and texts for them."""

import numpy as np
import pandas as pd
import pytest
import torch

transformers = pytest.importorskip("transformers")
tokenizers = pytest.importorskip("tokenizers")

WORDS = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "good", "bad", ",", *(f"w{number}" for number in range(13))]
# Large weights, so that a random model's answers depend on its input.
SIZES = {"hidden_size": 16, "num_hidden_layers": 3, "num_attention_heads": 2, "initializer_range": 0.4}
TEXT = SIZES | {"vocab_size": len(WORDS), "max_position_embeddings": 40}
CONFIGS = {
    "bert": TEXT | {"intermediate_size": 32},
    "distilbert": TEXT | {"hidden_dim": 32},
    "roberta": TEXT | {"intermediate_size": 32, "pad_token_id": 1},
    "gpt2": TEXT | {"eos_token_id": 1, "bos_token_id": 1},
    "vit": SIZES | {"intermediate_size": 32, "image_size": 32, "patch_size": 8},
    "dinov2": SIZES | {"image_size": 32, "patch_size": 8},
    "resnet": {"embedding_size": 8, "hidden_sizes": [8, 16], "depths": [1, 1], "layer_type": "basic"},
}
PROCESSORS = {
    "vit": lambda: transformers.ViTImageProcessor(size={"height": 32, "width": 32}),
    "dinov2": lambda: transformers.BitImageProcessor(size={"shortest_edge": 40}, crop_size={"height": 32, "width": 32}),
    "resnet": lambda: transformers.ConvNextImageProcessor(size={"shortest_edge": 32}, crop_pct=0.875),
}


def tokenizer(family):
    backend = tokenizers.Tokenizer(tokenizers.models.WordLevel({word: at for at, word in enumerate(WORDS)}, "[UNK]"))
    backend.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    if family == "gpt2":
        return transformers.PreTrainedTokenizerFast(tokenizer_object=backend, pad_token="[UNK]", padding_side="left")
    backend.post_processor = tokenizers.processors.BertProcessing(("[SEP]", 3), ("[CLS]", 2))
    names = ["input_ids", *["token_type_ids"] * (family == "bert"), "attention_mask"]
    pad = "[UNK]" if family == "roberta" else "[PAD]"
    return transformers.PreTrainedTokenizerFast(tokenizer_object=backend, pad_token=pad, model_input_names=names)


def save(folder, family, task="ForSequenceClassification", **settings):
    """Returns the model, and its tokenizer or image processor."""
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(family, **CONFIGS[family], **settings)
    model = getattr(transformers, f"AutoModel{task}").from_config(config).eval()
    reader = PROCESSORS[family]() if family in PROCESSORS else tokenizer(family)
    model.save_pretrained(folder)
    reader.save_pretrained(folder)
    return model, reader


def reviews(count=300, seed=0, longest=20):
    random = np.random.default_rng(seed)
    labels = random.choice(["good", "bad"], count)
    texts = [
        " ".join(random.permutation([label, *random.choice(WORDS[6:], random.integers(longest))])) for label in labels
    ]
    return pd.DataFrame({"text": texts, "label": labels})
