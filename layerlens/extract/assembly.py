"""Builds lazy traces from cached features and fitted heads."""

from dataclasses import asdict, replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import nn

from layerlens.analysis.parallel import spans
from layerlens.analysis.softmax import top_label
from layerlens.data.corruptions import Corruption
from layerlens.devices import describe
from layerlens.extract.feature_store import FeatureStore
from layerlens.extract.head_fitting import Fitted
from layerlens.extract.job import Job
from layerlens.extract.selection import Selection, sample_fields
from layerlens.files.access import digest
from layerlens.files.weights import weights_hash
from layerlens.heads.modules import OutputHead, posterior_variance
from layerlens.trace import BaseTrace, RegressionTrace, Trace
from layerlens.trace.attachments import Baseline, Posterior
from layerlens.trace.folder.logits import BLOCK_SAMPLES, blocks_over
from layerlens.trace.full_model import CLASSIFIER
from layerlens.trace.outputs import are_probabilities

CHECKED_SAMPLES = 16


def what_is_kept(job: Job, samples: Selection) -> dict[str, Any]:
    """The provenance that may change while the features and heads stay. A run that keeps the usual has None."""
    sources = [source for source in (samples.splits.held_out, samples.splits.reserve) if source and job.kept.keep]
    columns = [source.kept[list(job.kept.keep)].to_csv() for source in sources if source.kept is not None]
    return {"metadata": digest(columns) if columns else None, "previews": None if job.previews else False}


class Assembler:
    def __init__(self, job: Job, samples: Selection, store: FeatureStore, fitted: Fitted) -> None:
        self.job, self.samples, self.store, self.fitted, self.lineup = job, samples, store, fitted, fitted.lineup

    def clean(self) -> Trace | RegressionTrace:
        samples, held_out, provenance = self.samples, self.samples.splits.held_out, self._provenance()
        fields: dict[str, Any] = {
            **sample_fields(samples.traced, self.job.kept),
            "split": samples.split,
            "layers": tuple(site.name for site in self.lineup.sites[: self.lineup.layers]),
            "costs": self.lineup.macs(self.fitted.heads),
            "provenance": provenance,
            "resume_key": digest(self.job.cache_key, samples.hash, samples.seed, provenance["heads"]),
        }
        if held_out.classes is None:
            mean, variance = np.moveaxis(self._outputs(samples.keys()), -1, 0)
            noise = np.array([head.get_buffer("noise").item() for head in self.fitted.heads])
            is_number = held_out.kind == "features" and self.job.staged.example[0].shape[1] == 1
            x = np.concatenate(list(held_out.records())) if is_number else None
            return RegressionTrace(**fields, targets=samples.answers, mean=mean, variance=variance, noise=noise, x=x)
        if self.job.staged.signature.pads:
            fields["lengths"] = np.array([self.job.feed.lengths[key] for key in samples.keys().tolist()], np.int32)
        outputs = self._classifications(samples.keys())
        return Trace(**fields, **outputs, labels=samples.answers, classes=held_out.classes, raw=self._are_raw())

    def corrupted(self, clean: BaseTrace, corruption: Corruption) -> Trace:
        assert isinstance(clean, Trace)
        provenance = clean.provenance | {"corruption": asdict(corruption), "clean_trace": clean.id}
        changes = self._classifications(self.samples.keys(corruption))
        changes |= dict.fromkeys(("path", "id", "known_readings", "thumbnails"))
        return replace(clean, provenance=provenance, resume_key=clean.id, **changes)

    def _classifications(self, keys: np.ndarray) -> dict[str, Any]:
        """The fields of a Trace that depend on the features under `keys`."""
        classes = len(self.samples.splits.held_out.classes or ())
        return {
            "blocks": blocks_over(
                self.samples.split, self.lineup.layers, classes, lambda rows: self._outputs(keys[rows])
            ),
            "baseline": self._baseline(keys) if self.lineup.has_classifier else None,
            "posterior": partial(self._posterior, keys) if self.fitted.posteriors else None,
        }

    def _outputs(self, keys: np.ndarray) -> np.ndarray:
        """Of shape (layers, samples, outputs)."""
        return np.stack([self._of_exit(at, self.fitted.runs[at], keys) for at in range(self.lineup.layers)])

    def _of_exit(self, at: int, function: Any, keys: np.ndarray) -> np.ndarray:
        return self.store.apply(function, self.lineup.positions[at], keys, self.fitted.device)

    def _baseline(self, keys: np.ndarray) -> Baseline:
        blocks = [
            top_label(self._of_exit(-1, self.fitted.runs[-1], keys[rows])) for rows in spans(len(keys), BLOCK_SAMPLES)
        ]
        prediction, confidence = map(np.concatenate, zip(*blocks, strict=True))
        return Baseline(prediction.astype(np.int32), confidence)

    def _posterior(self, keys: np.ndarray) -> Posterior:
        def variance(at: int, features: torch.Tensor) -> torch.Tensor:
            return posterior_variance(self.fitted.runs[at].features(features), self.fitted.posteriors[at].whitener)

        variances = [self._of_exit(at, partial(variance, at), keys) for at in range(self.lineup.layers)]
        return Posterior(
            np.stack(variances), np.stack([posterior.factor.numpy() for posterior in self.fitted.posteriors])
        )

    def _are_raw(self) -> bool:
        """False if the model's own outputs are probabilities, or their logs."""
        logits = self._outputs(self.samples.keys()[:CHECKED_SAMPLES])
        own = [layer for layer, head in zip(logits, self.fitted.heads, strict=False) if isinstance(head, OutputHead)]
        return not any(are_probabilities(layer, logs=True) for layer in own)

    def _provenance(self) -> dict[str, Any]:
        job, lineup, splits = self.job, self.lineup, self.samples.splits
        provenance = {
            "model": Path(job.adapter.name).name,
            "data": job.feed.name,
            "weights": job.feature_settings["weights"],
            "probe": job.probe,
            "fit_to": self.fitted.fit_to,
            "heads": weights_hash(nn.ModuleList(self.fitted.heads)),
            "last_layer": CLASSIFIER if lineup.probes < lineup.layers else "probe",
            "shapes": [site.layout.shape for site in lineup.sites[: lineup.layers]],
            "preprocessing": job.feed.preprocessing and asdict(job.feed.preprocessing),
            "precision": job.precision,
            "train_samples": len(set(splits.train.ids)),
            "shared_with_training": splits.shared,
            "cal_from_one_source": job.feed.is_one_source and not job.adapter.checkpoint,
            "truncated": job.feed.truncated,
            "skipped": job.feed.skipped,
            "why_uncut": job.staged.why_whole,
            "seed": job.seed,
            "device": describe(job.staged.device),
            "batch_size": job.batch_size,
            "read_with": job.read_with,
            **what_is_kept(job, self.samples),
        }
        if job.adapter.origin is None:
            provenance["from_module"] = True
        if checkpoint := job.adapter.checkpoint:
            provenance |= {"training": checkpoint.settings, "history": checkpoint.history}
        if self.fitted.no_laplace:
            provenance["no_laplace"] = self.fitted.no_laplace
        return provenance
