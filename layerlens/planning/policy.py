"""Policy: a certified rule for leaving early, and policy.json."""

from contextlib import suppress
from dataclasses import asdict, dataclass, fields
from pathlib import Path
from typing import Any

import numpy as np

from layerlens.analysis.gate import FEATURES, gate_features, gate_score
from layerlens.analysis.softmax import Evidence
from layerlens.display import html_card
from layerlens.errors import LayerlensError, some
from layerlens.files.access import digest, in_the_way, read_document, reading, write_document
from layerlens.planning.goals import ACCURACY, AGREEMENT, MAX_DROP, Goal
from layerlens.planning.rescaling import rescaled
from layerlens.planning.scoring import features_at, gate_scores, gates_taken
from layerlens.planning.standards import BOTH, LABELS, MODEL
from layerlens.trace import Trace
from layerlens.trace.folder.derived import POLICY, discard, locked, publish, require_discardable_reports
from layerlens.trace.folder.latency import CERTIFIED, replace_latency
from layerlens.trace.folder.manifest import MANIFEST, read_manifest
from layerlens.trace.full_model import with_classifier

FORMAT, VERSION = "layerlens-policy", 2
# The tables that are about the run's policy alone.
POLICY_TABLES = ("certified", "certified_exits", "certified_classes")
# The tables that go stale when the run gets another policy.
WITH_POLICY = (*POLICY_TABLES, "exits_by")
COST_WORDS = {"seconds": "measured time", "MACs": "MACs", "layers": "layers", "imported": "the imported cost"}


@dataclass(frozen=True)
class Gate:
    """A sample leaves at `layer` if the logistic of its weighted features reaches `threshold`."""

    layer: int
    name: str
    threshold: float = 0.0
    weights: tuple[float, ...] = (0.0,) * len(FEATURES)

    def as_stored(self) -> dict[str, Any]:
        """JSON has no infinity, so the threshold of a gate that is never taken is null."""
        threshold = self.threshold if self.threshold < np.inf else None
        return asdict(self) | {"threshold": threshold, "weights": dict(zip(FEATURES, self.weights, strict=True))}

    @classmethod
    def from_stored(cls, stored: dict[str, Any]) -> "Gate":
        threshold = np.inf if stored["threshold"] is None else stored["threshold"]
        return cls(stored["layer"], stored["name"], threshold, tuple(stored["weights"][name] for name in FEATURES))


def binding_of(trace: Trace) -> dict[str, Any]:
    """What a policy is tied to. `weights` and `heads` are hashes, which an imported trace lacks."""
    recorded = trace.provenance
    return {
        "layers": list(trace.layers),
        "classes": digest(trace.classes),
        "transforms": recorded.get("transforms", []),
        **{key: recorded.get(key) for key in ("weights", "heads")},
        "trace": trace.id,
    }


@dataclass(frozen=True)
class Policy:
    """`gates` are the exits that it evaluates, the last of which takes whatever is left.

    `expected_cost` is a fraction of the full model's, in `cost_unit`, on the `samples` that certified it.
    `full_model` says in words what a drop or agreement is measured against.
    `standard` says what judged the samples: their `labels`, the full `model`'s answers, or `both`.
    `seed`, `batch_size` and `class_drop` are as given to `plan`.
    `disagreement_bound` is the share of answers unlike the full model's that the audit takes as normal.
    `draws` counts the independent ones among the `cal_samples`: a group, or the copies of a sample, are one draw.
    `guarded_class` names a class that a cheaper policy would have given up, and `lost_class` one that a budget does.
    `small_classes` have too few samples to certify `class_drop`.
    For a scaled trace, the gates read its logits divided by `temperatures`. Older files lack the fields from `seed` on.
    """

    goal: Goal
    gates: tuple[Gate, ...]
    cost_unit: str
    expected_cost: float
    samples: int
    bound_to: dict[str, Any]
    full_model: str
    standard: str = LABELS
    seed: int = 0
    batch_size: int | None = None
    class_drop: float | None = None
    disagreement_bound: float | None = None
    cal_samples: int | None = None
    draws: int | None = None
    guarded_class: str | None = None
    lost_class: str | None = None
    small_classes: tuple[str, ...] = ()
    temperatures: tuple[float, ...] = ()

    @property
    def layers(self) -> tuple[int, ...]:
        return tuple(gate.layer for gate in self.gates)

    @property
    def promise(self) -> str:
        value, note = f"{100 * self.goal.value:g}", ""
        if self.goal.kind == ACCURACY:
            claim = f"accuracy is at least {value}%"
        elif self.goal.kind == AGREEMENT:
            claim = f"at least {value}% of the predictions agree with {self.full_model}"
        elif self.goal.kind == MAX_DROP and self.standard == MODEL:
            claim = f"at least {100 * (1 - self.goal.value):g}% of the predictions agree with {self.full_model}"
            note = " With no labels, agreement is certified: the drop in accuracy is at most the disagreement."
        elif self.goal.kind == MAX_DROP:
            claim = f"accuracy is at most {_points(self.goal.value)} below that of {self.full_model}"
            if self.standard == BOTH:
                note = " A sample with no label counted as lost wherever it disagreed."
        else:
            claim = f"mean cost, in {COST_WORDS[self.cost_unit]}, is at most {value}% of the full model's"
        if self.class_drop is not None and self.class_drop < 1:
            if self.standard == MODEL:
                claim += f", as do at least {100 * (1 - self.class_drop):g}% in each class that it predicts"
            else:
                claim += f", and no class's accuracy falls by over {_points(self.class_drop)} against {self.full_model}"
        if self.draws != self.cal_samples:
            note += " Each group of related or repeated samples counts once."
        confidence = f"{100 * self.goal.confidence:g}"
        return f"With {confidence}% confidence, {claim}, on data distributed like the calibration split.{note}"

    @property
    def notes(self) -> list[str]:
        """What limited the plan, in sentences."""
        notes = []
        if self.draws != self.cal_samples:
            notes.append(f"The {self.cal_samples:,} calibration samples are {self.draws:,} independent draws.")
        gives_up = "loses over half of what the full model gets right in the class"
        if self.guarded_class is not None:
            notes.append(
                f"A cheaper policy meets the goal, but {gives_up} {self.guarded_class!r}. --class-drop 1 accepts that."
            )
        if self.lost_class is not None:
            notes.append(f"Within this budget, the policy {gives_up} {self.lost_class!r}.")
        if self.small_classes:
            notes.append(
                "No sample can leave early, as these classes have too few calibration samples to certify "
                f"--class-drop {self.class_drop:g}: {some(self.small_classes)}."
            )
        return notes

    def __repr__(self) -> str:
        exits = ", ".join(gate.name for gate in self.gates)
        return (
            f"<Policy: {self.promise} Exits: {exits}. Cost {self.expected_cost:.1%}, in {COST_WORDS[self.cost_unit]}.>"
        )

    def _repr_html_(self) -> str:
        levels = [f"{gate.threshold:.3f}" if gate.threshold <= 1 else "never" for gate in self.gates[:-1]]
        rows = ((gate.layer, gate.name, level) for gate, level in zip(self.gates, [*levels, "always"], strict=True))
        title = f"{self.promise} Cost: {self.expected_cost:.1%}, in {COST_WORDS[self.cost_unit]}."
        return html_card(title, ("layer", "name", "leaves at a gate score of"), rows)

    def leaves(self, seen: Evidence) -> np.ndarray:
        """Which samples leave now, given the readings (exits so far, samples) of the policy's own exits."""
        gate = self.gates[len(seen.confidence) - 1]
        return gate_score(np.array(gate.weights), gate_features(seen)) >= gate.threshold

    def exits(self, trace: Trace, split: str | None = None) -> np.ndarray:
        """The layer that each sample leaves at, in the trace's order.

        One past the trace's last layer is the model's own classifier, where the trace does not end in that.

        Parameters
        ----------
        trace : Trace
            Of the model that the policy was planned for.
        split : str, optional
            `cal` or `test`. By default, both.
        """
        self.require_bound_to(binding_of(trace))
        weights = np.array([gate.weights for gate in self.gates])
        thresholds = np.array([[gate.threshold for gate in self.gates]])
        readings = with_classifier(rescaled(trace, self.temperatures)).readings(split)
        scores = gate_scores(weights, features_at(readings, self.layers))
        return np.take(self.layers, gates_taken(scores, thresholds)[0])

    def require_bound_to(self, theirs: dict[str, Any]) -> None:
        for key, ours in self.bound_to.items():
            if key != "trace" and None not in (ours, theirs[key]) and ours != theirs[key]:
                raise LayerlensError(f"The policy was planned for other {key} than this run has. Plan it again.")

    def save(self, path: str | Path) -> Path:
        """Write the policy as JSON, and return the file's path.

        Parameters
        ----------
        path : str or Path
            A file, or a folder to write policy.json in. In a run, that discards the tables, figures and latency of
            the policy that it replaces. A file that is no policy is never replaced.
        """
        path = _file_at(path)
        if path.exists() and not _is_policy_file(path) and path.stat().st_size:
            raise in_the_way(path)
        if path.name == POLICY and (path.parent / MANIFEST).exists():
            with locked(path.parent):
                if not self._is_in(path):
                    _discard_results(path.parent)
                    self._write(path)
        else:
            self._write(path)
        return path

    def _write(self, path: Path) -> None:
        gates = [gate.as_stored() for gate in self.gates]
        write_document({"promise": self.promise, **asdict(self), "gates": gates}, path, FORMAT, VERSION)

    def _is_in(self, path: Path) -> bool:
        with suppress(LayerlensError):
            return self == Policy.load(path)
        return False

    @classmethod
    def load(cls, path: str | Path) -> "Policy":
        """Read a saved policy. No trace is opened.

        Parameters
        ----------
        path : str or Path
            A policy file, or a folder that holds policy.json.
        """
        path = _file_at(path)
        if not path.exists():
            raise LayerlensError(f"There is no policy at {path}. Make one with `layerlens plan`.")
        stored = read_document(path, FORMAT, VERSION)
        try:
            known = {field.name: stored[field.name] for field in fields(cls) if field.name in stored}
            known["goal"] = Goal(**stored["goal"])
            known["gates"] = tuple(map(Gate.from_stored, stored["gates"]))
            known |= {name: tuple(stored.get(name, ())) for name in ("small_classes", "temperatures")}
            # Version 1 measured a drop against the last layer of the trace, whatever that was.
            known.setdefault("full_model", "the last exit")
            return cls(**known)
        except (KeyError, TypeError) as error:
            raise LayerlensError(f"{path} is damaged, at {error}. Run `layerlens plan` again.") from error


def _points(drop: float) -> str:
    value = f"{100 * drop:g}"
    return f"{value} {'point' if value == '1' else 'points'}"


def _file_at(path: str | Path) -> Path:
    path = Path(path).expanduser()
    return path / POLICY if path.is_dir() else path


def _is_policy_file(path: Path) -> bool:
    """A damaged one counts too, so that planning again mends it."""
    with reading(path):
        return path.is_file() and f'"{FORMAT}"'.encode() in path.read_bytes()


def _discard_results(run: Path) -> None:
    origin = read_manifest(run)["id"]
    require_discardable_reports(run)
    discard(run / "figures")
    publish(run / "tables", {}, outdated=[f"{name}.parquet" for name in WITH_POLICY])
    replace_latency(run, origin, {"policy": CERTIFIED})


def planned_for(trace: Trace) -> Policy | None:
    """The run's own policy, if it has one that was planned on its present trace."""
    if trace.path is None or not _is_policy_file(trace.path / POLICY):
        return None
    policy = Policy.load(trace.path)
    return policy if policy.bound_to["trace"] == trace.id else None
