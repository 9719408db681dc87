"""A policy fitted to a trace: its rules, its thresholds, and whether a running model could follow it."""

from dataclasses import dataclass, replace
from functools import cached_property, partial

import numpy as np

from layerlens.analysis.decisions import first_layer
from layerlens.analysis.policies import POLICIES, PolicyKind, Rule
from layerlens.analysis.seeding import seeded_order
from layerlens.analysis.seen import LabelsWithheld, LogitsWithheld, Seen, why_not_deployable
from layerlens.analysis.sweep import THRESHOLDS, thresholds_for
from layerlens.errors import require_choice
from layerlens.files.access import digest
from layerlens.trace.classification import Trace
from layerlens.trace.folder.logits import Block
from layerlens.trace.predictors import TRANSFORMS

# A user's policy is checked once per layer, on as many samples as keep all those checks under this many values.
CHECKED_VALUES, FEWEST_CHECKED = 1 << 25, 16


@dataclass(frozen=True, eq=False)
class FittedPolicy:
    """`trace` is the one that it reads, which may be a transform. Only a user's own policy can have an `obstacle`."""

    name: str
    kind: PolicyKind
    trace: Trace
    rules: list[Rule]
    has_threshold: bool
    reads_logits: bool = False
    reads_labels: bool = False
    obstacle: str | None = None

    @property
    def deployable(self) -> bool:
        return self.kind.deployable and self.obstacle is None

    @cached_property
    def thresholds(self) -> np.ndarray:
        """Those that the tables try. It is one NaN for a policy that has none."""
        if not self.has_threshold:
            return np.array([np.nan])
        if not self.kind.is_own:
            return THRESHOLDS
        split = "cal" if self.deployable and len(self.trace.rows("cal")) else "test"
        return thresholds_for(np.array([self.scores(rule, split) for rule in self.rules]))

    def scores(self, rule: Rule, split: str) -> np.ndarray:
        """Of shape (layers, samples)."""
        if not self.kind.is_own:
            return rule.score(self.trace.readings(split))
        return self.trace.cached((self, rule, split), partial(self._own_scores, rule, split))

    def exits(self, rule: Rule, split: str, threshold: float = np.nan) -> np.ndarray:
        """The layer that each sample leaves at."""
        if rule.heads is not None and len(rule.heads) == 1:
            return np.full(len(self.trace.rows(split)), rule.heads[0])
        scores = self.scores(rule, split)
        return first_layer(scores if scores.dtype == bool else scores >= (threshold if self.has_threshold else 1))

    def _own_scores(self, rule: Rule, split: str) -> np.ndarray:
        trace, rows = self.trace, self.trace.required_rows(split)
        readings = trace.readings(split)
        if not self.reads_logits:
            return rule.score(Seen(readings, None, trace.labels[rows] if self.reads_labels else None))

        def of_block(block: Block, logits: np.ndarray) -> np.ndarray:
            labels = trace.labels[block.rows] if self.reads_labels else None
            return rule.score(Seen(readings.take(np.searchsorted(rows, block.rows)), logits, labels))

        # On one thread, since the user's function need not be safe on several.
        return np.concatenate(list(trace.map_blocks(of_block, trace.wide_blocks(split), threads=1)), axis=1)


def fit_policy(trace: Trace, name: str) -> FittedPolicy:
    """Fit a policy on `cal`. A user's own is then tried on some samples, to see what it reads."""
    require_choice("policy", name, POLICIES)
    kind = POLICIES[name]
    if kind.needs_logits:
        trace.require_logits()
    if kind.transform:
        require_choice(f"transform for the policy `{name}`:", kind.transform, TRANSFORMS)
    read = getattr(trace, kind.transform)() if kind.transform else trace
    # The built-in policies on a transform fit nothing, so they are spared a pass over its `cal` logits.
    rules = (read if kind.is_own else trace).rules(name)
    fitted = FittedPolicy(name, kind, read, rules, kind.has_threshold)
    return _examined(fitted) if kind.is_own else trace.cached(kind, lambda: fitted)


def _examined(fitted: FittedPolicy) -> FittedPolicy:
    trace, reads_logits, reads_labels = fitted.trace, False, False
    while True:
        given = reads_logits, reads_labels
        seen = trace.cached(("checked", *given), partial(_checked_samples, trace, *given))
        try:
            scores = np.array([rule.score(seen) for rule in fitted.rules])
            break
        except LogitsWithheld:
            assert not reads_logits
            trace.require_logits()
            reads_logits = True
        except LabelsWithheld:
            assert not reads_labels
            trace.required_rows("test", labelled=True)
            reads_labels = True

    def examine() -> FittedPolicy:
        obstacles = (why_not_deployable(rule.score, seen) for rule in fitted.rules)
        return replace(
            fitted,
            has_threshold=fitted.has_threshold and scores.dtype != bool,
            reads_logits=reads_logits,
            reads_labels=reads_labels,
            obstacle="it reads the label" if reads_labels else next(filter(None, obstacles), None),
        )

    # The scores are part of the key, as a notebook may change a variable that the function reads.
    return trace.cached((fitted.kind, digest(scores)), examine)


def _checked_samples(trace: Trace, with_logits: bool, with_labels: bool) -> Seen:
    split = "test" if len(trace.rows("test")) else "cal"
    rows, logits = trace.rows(split), None
    width = len(trace.layers) ** 2 * (len(trace.classes) if with_logits else 1)
    count = max(FEWEST_CHECKED, CHECKED_VALUES // width)
    if with_logits:
        block = next(block for block in trace.blocks if block.split == split)
        places, logits = np.searchsorted(rows, block.rows[:count]), block.read()[:, :count]
    else:
        places = np.sort(seeded_order(trace.ids[rows], 0, "checked")[:count])
    return Seen(trace.readings(split).take(places), logits, trace.labels[rows[places]] if with_labels else None)
