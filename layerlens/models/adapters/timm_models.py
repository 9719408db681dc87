"""timm's models: by name, with weights from the hub or a file, or as modules."""

import difflib
from pathlib import Path
from typing import Any

import timm
from timm.data import infer_imagenet_subset, resolve_data_config
from timm.models import is_model, split_model_name_tag
from timm.models.resnet import Bottleneck, ResNet
from torch import nn

from layerlens.data.hub import downloading
from layerlens.data.images import Preprocessing
from layerlens.errors import LayerlensError
from layerlens.files.weights import load_weights, read_weights, without_wrappers
from layerlens.models.adapters.base import POOL, Adapter, Origin
from layerlens.models.adapters.imagenet import imagenet_namings
from layerlens.models.survey import Seen, Survey

PAPER_RESNET18 = ("1.0", "1.1", "2.0", "2.1", "3.0", "3.1", "3.1", "4.0", "4.1")


def is_from_timm(module: nn.Module) -> bool:
    return hasattr(module, "pretrained_cfg") or any(kind.__module__.startswith("timm.") for kind in type(module).mro())


class TimmAdapter(Adapter):
    def __init__(self, module: nn.Module, name: str, origin: Origin | None) -> None:
        super().__init__(module, name, origin)
        self.channels_last = "NHWC" in str(getattr(module, "output_fmt", ""))
        self.reads_class_token = getattr(module, "global_pool", None) == "token"
        if getattr(module, "pretrained_cfg", None):
            self.preprocessing = Preprocessing.from_config(resolve_data_config(model=module))
            self.namings = _namings(module)

    def anchors(self, repeats: bool) -> list[str] | None:
        if not isinstance(self.module, ResNet):
            return None
        depths = [len(list(self.module.get_submodule(f"layer{stage}").children())) for stage in (1, 2, 3, 4)]
        if depths == [2, 2, 2, 2]:
            # The pooled output is block 4.1's, so by default that block is not tapped twice.
            blocks = list(PAPER_RESNET18 if repeats else dict.fromkeys(PAPER_RESNET18[:-1]))
        elif isinstance(self.module.get_submodule("layer1.0"), Bottleneck) and min(depths) >= 3:
            ends = [depth - 1 for depth in depths]
            picks = [(0, ends[0]), (0, ends[1]), (0, depths[2] // 2, ends[2]), (0, depths[3] // 2)]
            blocks = [f"{stage}.{block}" for stage, picked in enumerate(picks, 1) for block in picked]
        else:
            return None
        return ["conv1", "maxpool", *(f"layer{block}" for block in blocks), POOL]

    def prefix_tokens(self, survey: Survey, seen: Seen) -> int:
        """None until the class token has joined, which in CaiT, XCiT and ConViT is many blocks in."""
        model = survey.entry.model
        tokens = [token for name in ("cls_token", "reg_token") if (token := getattr(model, name, None)) is not None]
        has_joined = all(survey.flow.has_read(token, seen.operation) for token in tokens)
        return getattr(model, "num_prefix_tokens", 0) if has_joined else 0


def create(name: str, weights: Path | None, pretrained: bool) -> nn.Module:
    name = name.removeprefix("timm/")
    if not name.startswith(("hf-hub:", "hf_hub:", "local-dir:")):
        architecture, tag = split_model_name_tag(name)
        if not is_model(architecture) or (tag and name not in timm.list_pretrained()):
            near = difflib.get_close_matches(name, timm.list_pretrained())
            raise LayerlensError(
                f"{name} is not a timm model, a transformers model (owner/name), a checkpoint or file.py:function."
                + (f" The nearest timm names: {', '.join(near)}." if near else "")
            )
    if weights:
        return _with_local_weights(name, weights)
    with downloading(f"the weights of {name}", "You can give a local file with --weights."):
        return timm.create_model(name, pretrained=pretrained)


def _with_local_weights(name: str, file: Path) -> nn.Module:
    module: Any = timm.create_model(name)
    weights = without_wrappers(read_weights(file), module.state_dict())
    classifier = module.pretrained_cfg.get("classifier")
    if classifier and not isinstance(classifier, str):
        classifier = classifier[0]
    own = weights.get(f"{classifier}.weight")
    if own is not None and len(own) != module.num_classes:
        module.reset_classifier(len(own))
    load_weights(module, weights, f"{file} does not fit {name}")
    return module


def _namings(module: Any) -> list[list[str]]:
    config, count = module.pretrained_cfg, getattr(module, "num_classes", None)
    if len(names := config.get("label_names") or ()) == count and count:
        return [list(names)]
    if not count or count != config.get("num_classes") or not (subset := infer_imagenet_subset(module)):
        return []
    return imagenet_namings(subset)
