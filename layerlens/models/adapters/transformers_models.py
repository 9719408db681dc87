"""Hugging Face transformers: sequence classifiers, image classifiers and bare encoders. No remote code is run."""

import inspect
import json
import re
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import nn

from layerlens.data.hub import downloading
from layerlens.data.images import Preprocessing
from layerlens.data.tokens import IDS, MASK, TYPES, Tokenizing
from layerlens.errors import LayerlensError
from layerlens.models.adapters.base import POOL, Adapter, Origin
from layerlens.models.adapters.image_processors import as_preprocessing
from layerlens.models.adapters.imagenet import imagenet_namings, told_apart
from layerlens.models.signature import Inputs, Padding, Signature, TokenMask
from layerlens.models.survey import Seen, Survey
from layerlens.training.seeding import seeded

CLASSIFIER = re.compile(r"For(Sequence|Image)Classification")
# Heads that only served pretraining are left off.
ENCODER = re.compile(r"(Model|ForMaskedLM|ForPreTraining|ForCausalLM|ForMaskedImageModeling)$")
MOST_BLOCKS = 12
# Tokenizers with no limit state a huge one.
NO_LIMIT, DEFAULT_LENGTH = 1_000_000, 512


def is_transformers_name(name: str) -> bool:
    """A folder from `save_pretrained`, or a hub id outside timm's."""
    if (config := Path(name).expanduser() / "config.json").is_file():
        return "model_type" in json.loads(config.read_bytes())
    return bool(re.fullmatch(r"\w[\w.-]*/[\w.-]+", name)) and not name.startswith("timm/") and not Path(name).exists()


def is_from_transformers(module: nn.Module) -> bool:
    """A user's own subclass may have any head, so it counts as any other module."""
    return type(module).__module__.startswith("transformers.") and hasattr(module, "base_model")


@contextmanager
def _loading(what: str, name: str) -> Iterator[Any]:
    """Yields the library, silenced: its report of unused weights is about the heads that are left off."""
    try:
        import transformers
    except ImportError as error:
        raise LayerlensError(
            f"{name} needs the transformers library. In layerlens's folder, run: pip install '.[transformers]'"
        ) from error
    verbosity, had_bars = transformers.logging.get_verbosity(), transformers.logging.is_progress_bar_enabled()
    transformers.logging.set_verbosity_error()
    if not sys.stderr.isatty():
        transformers.logging.disable_progress_bar()
    try:
        if Path(name).is_dir():
            try:
                yield transformers
            except (OSError, ValueError) as error:
                raise LayerlensError(f"Cannot load {what} in {name}: {error}") from error
        else:
            with downloading(f"{what} of {name}", "You can give a folder from save_pretrained."):
                yield transformers
    finally:
        transformers.logging.set_verbosity(verbosity)
        if had_bars:
            transformers.logging.enable_progress_bar()


def _require_supported(architecture: str, config: Any, name: str) -> None:
    problem = getattr(config, "problem_type", None)
    if CLASSIFIER.search(architecture):
        if problem in ("multi_label_classification", "regression"):
            raise LayerlensError(f"{name} is for {problem.replace('_', ' ')}. layerlens needs one class per sample.")
    elif not ENCODER.search(architecture) or getattr(config, "is_encoder_decoder", False):
        raise LayerlensError(
            f"{name} is a {architecture}. layerlens takes sequence classifiers, image classifiers and bare encoders."
        )


def create(name: str, pretrained: bool) -> nn.Module:
    with _loading("the configuration", name) as transformers:
        config = transformers.AutoConfig.from_pretrained(name, trust_remote_code=False)
    architecture = (config.architectures or ["Model"])[0]
    _require_supported(architecture, config, name)
    task = CLASSIFIER.search(architecture)
    kind = getattr(transformers, f"AutoModel{task[0] if task else ''}")
    # Seeded, so that a pooler which the weights lack is the same every time.
    with _loading("the weights", name), seeded(0):
        if not pretrained:
            return kind.from_config(config, trust_remote_code=False)
        model, loaded = kind.from_pretrained(
            name, trust_remote_code=False, dtype=torch.float32, output_loading_info=True
        )
    if missing := sorted(key for key in loaded["missing_keys"] if task or not key.startswith("pooler.")):
        raise LayerlensError(f"{name} lacks the weights of {missing[0]}, so that part of it was never trained.")
    return model


class TransformersAdapter(Adapter):
    reads_class_token = True

    def __init__(self, module: Any, name: str, origin: Origin | None) -> None:
        super().__init__(module, name, origin)
        self.config = module.config
        self.location = origin.model if origin and Path(origin.model).is_dir() else module.name_or_path
        architecture = type(module).__name__
        _require_supported(architecture, self.config, name)
        self.classifies = bool(CLASSIFIER.search(architecture))
        if not self.classifies:
            self.module = module.base_model
        self.takes_text = module.main_input_name == IDS
        names = [self.config.id2label[label] for label in range(self.config.num_labels)] if self.classifies else []
        if len(names) > 1 and names[0] != "LABEL_0":
            is_imagenet = len(names) == 1000 and names[0].startswith("tench")
            self.namings = imagenet_namings("imagenet-1k") if is_imagenet else [told_apart(names)]
        # Without a padding token, GPT-2's classifier refuses batches.
        if self.takes_text and self.config.pad_token_id is None and origin:
            self.config.pad_token_id = self._pad

    @property
    def _pad(self) -> int:
        ids = (getattr(self.config, name, None) for name in ("pad_token_id", "eos_token_id"))
        return next((each for each in ids if isinstance(each, int)), 0)

    @cached_property
    def preprocessing(self) -> Preprocessing:  # type: ignore[override]
        with _loading("the image processor", self.location) as transformers:
            processor = transformers.AutoImageProcessor.from_pretrained(self.location, trust_remote_code=False)
        return as_preprocessing(processor)

    def tokenizing(self, max_length: int | None) -> Tokenizing:
        with _loading("the tokenizer", self.location) as transformers:
            tokenizer = transformers.AutoTokenizer.from_pretrained(self.location, trust_remote_code=False)
        # With no vocabulary file, some tokenizers load with only their special tokens.
        if not hasattr(tokenizer, "backend_tokenizer") or len(tokenizer) <= len(tokenizer.all_special_ids):
            raise LayerlensError(f"{self.name} has no tokenizer.json. Save its tokenizer there, or pass a DataLoader.")
        limit = self._longest(tokenizer.model_max_length)
        least = tokenizer.num_special_tokens_to_add(pair=True) + 2
        if max_length is not None and not least <= max_length <= (limit or max_length):
            raise LayerlensError(f"--max-length must lie between {least} and {limit or 'any length'} for this model.")
        has_types = TYPES in tokenizer.model_input_names and TYPES in inspect.signature(self.module.forward).parameters
        return Tokenizing(
            definition=tokenizer.backend_tokenizer.to_str(),
            names=(IDS, MASK, TYPES) if has_types else (IDS, MASK),
            pad=self._pad,
            max_length=max_length or limit or DEFAULT_LENGTH,
            truncation_side=tokenizer.truncation_side,
        )

    def _longest(self, of_tokenizer: int) -> int | None:
        limits = [of_tokenizer, getattr(self.config, "max_position_embeddings", NO_LIMIT)]
        modules: dict[str, Any] = dict(self.module.named_modules())
        for name, module in modules.items():
            # RoBERTa counts positions from after its padding token.
            if name.endswith("position_embeddings") and getattr(module, "padding_idx", None):
                limits.append(len(module.weight) - module.padding_idx - 1)
        return min((limit for limit in limits if 0 < limit < NO_LIMIT), default=None)

    def signature(self, example: Inputs, keywords: Sequence[str] | None, token_mask: TokenMask | None) -> Signature:
        plain = super().signature(example, keywords, token_mask)
        options = {"return_dict": True} | ({"use_cache": False} if getattr(self.config, "use_cache", False) else {})
        mask = plain.token_mask
        is_padded = isinstance(mask, Padding) and mask.marks_real and set(plain.names) <= {IDS, MASK, TYPES}
        return replace(
            plain,
            options=options,
            output="logits" if self.classifies else "last_hidden_state",
            pads=tuple(self._pad if name == IDS else 0 for name in plain.names) if is_padded else None,
        )

    def default_taps(self) -> list[str] | None:
        """The embeddings and the blocks. A model in stages, such as a ResNet, is tapped like any other."""
        modules = dict(self.module.named_modules())
        count = getattr(self.config, "num_hidden_layers", -1)
        lists = [name for name, module in modules.items() if isinstance(module, nn.ModuleList) and len(module) == count]
        if len(lists) != 1 or hasattr(self.config, "depths"):
            return None
        base = f"{self.module.base_model_prefix}." if self.classifies else ""
        embeddings = [base + name for name in ("embeddings", "drop", "embed_tokens") if base + name in modules]
        blocks = [f"{lists[0]}.{at}" for at in np.unique(np.linspace(0, count - 1, MOST_BLOCKS).round().astype(int))]
        return [*embeddings[:1], *blocks[:-1], POOL if self.classifies else blocks[-1]]

    def prefix_tokens(self, survey: Survey, seen: Seen) -> int:
        """Only images have any. A text's early class token knows little, so all its real tokens are read."""
        kinds = ("cls_token", "distillation_token", "register_tokens")
        tokens = [weight for name, weight in survey.entry.model.named_parameters() if name.endswith(kinds)]
        return sum(token.shape[1] for token in tokens if survey.flow.has_read(token, seen.operation))
