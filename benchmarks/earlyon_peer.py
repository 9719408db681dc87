"""earlyon's speed-up on the frozen ResNet-18 and the data of a run, at a drop of 0.01. Needs `pip install earlyon`.

    python benchmarks/earlyon_peer.py RUN DATA [IMAGES]

RUN is `resnet18.tv_in1k` with `linear` probes. Its last probe becomes the classifier, and earlyon's two default
heads, which pool their input, are trained on its cached features. earlyon calibrates and routes by itself.
"""

import sys
from pathlib import Path
from time import perf_counter

import numpy as np
import timm
import torch
from earlyon.core.thresholds import calibrate_thresholds
from earlyon.models import custom_ee
from torch.utils.data import DataLoader, TensorDataset

import layerlens as ll
from layerlens.data.batches import read_batches
from layerlens.data.images import Preprocessing
from layerlens.data.locate import open_data
from layerlens.heads.files import heads_file, load_heads

EXITS = {"layer2": "layer2.1", "layer3": "layer3.1"}
EPOCHS = 20


def build(trace, train):
    backbone = timm.create_model("resnet18.tv_in1k", pretrained=True)
    backbone.fc = load_heads(heads_file(trace.path, "linear"))[0][-1]
    model = custom_ee(backbone.eval(), list(EXITS), len(trace.classes))
    cached = np.concatenate([np.load(shard) for shard in trace.path.glob("features/*/shard-*.npy")])
    cached = cached[np.argsort(cached["fingerprint"])]
    cached, labels = cached[np.searchsorted(cached["fingerprint"], train.fingerprints)], torch.from_numpy(train.labels)
    for head, tap in zip(model.exit_heads.values(), EXITS.values(), strict=True):
        features = torch.from_numpy(cached[f"column{trace.layers.index(tap)}"].copy())
        optimizer = torch.optim.Adam(head.train().parameters(), 1e-3)
        for _ in range(EPOCHS):
            for batch in torch.randperm(len(labels)).split(32):
                optimizer.zero_grad()
                torch.nn.functional.cross_entropy(head(features[batch]), labels[batch]).backward()
                optimizer.step()
    return model.eval(), backbone


def main(run, data, count="1000"):
    torch.manual_seed(0)
    trace, (train, held_out) = ll.load(Path(run)), open_data(data)
    model, backbone = build(trace, train)
    preprocessing = Preprocessing.from_config(trace.provenance["preprocessing"])

    def tensors(split):
        source = held_out.subset(trace.rows(split)[: int(count)])
        images = torch.cat([preprocessing.normalise(x) for x in read_batches(source, preprocessing, 32)])
        return images.contiguous(), torch.from_numpy(source.labels)

    calibrate_thresholds(model, DataLoader(TensorDataset(*tensors("cal")), 8), target_accuracy_drop=0.01)
    images, labels = tensors("test")
    for size, routed in (
        (1, lambda x: model(x).prediction),
        (4, lambda x: model.forward_inference_batched(x).predictions),
    ):
        seconds, right = np.zeros(2), np.zeros(2)
        with torch.inference_mode():
            for turn, answers in zip(images.split(20), labels.split(20), strict=True):
                for at, function in enumerate((routed, backbone)):
                    started = perf_counter()
                    logits = torch.cat([function(batch) for batch in turn.split(size)])
                    seconds[at] += perf_counter() - started
                    right[at] += (logits.argmax(dim=1) == answers).sum().item() / len(labels)
        print(
            f"batch {size}: {seconds[1] / seconds[0]:.2f}x its own backbone, {len(labels) / seconds[0]:.1f} images/s, "
            f"accuracy {right[0]:.3f} against {right[1]:.3f}"
        )


if __name__ == "__main__":
    main(*sys.argv[1:])
