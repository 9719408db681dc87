"""What `analyze` could not compute, in the words of the questions and not the names of the tables."""

from collections.abc import Mapping

from layerlens.analysis.policies import POLICIES
from layerlens.report.wording import capitalised, in_words
from layerlens.tables.registry import TABLES

# A table stands for its whole group, unless it is named here.
GROUP_WORDS = {
    "calibration": "measures of calibration",
    "calibrators": "the comparison of calibrators",
    "decisions": "where predictions settle",
    "policies": "the comparison of policies",
    "anytime": "overthinking",
    "sets": "prediction sets",
}
TABLE_WORDS = {
    "baseline": "measures of calibration",
    "selective": "risk against coverage",
    "risk_coverage": "risk against coverage",
    "decision_classes": "results by class",
    "certified_classes": "results by class",
    "certified": "the run's policy",
    "certified_exits": "the run's policy",
    "examples": "example images",
    "suspects": "suspect labels",
    "samples": "the samples that need a look",
    "targets": "policies for target accuracies",
    "policy_differences": "differences between policies",
    "equal_cost": "the comparison at equal cost",
}


def _words(part: str) -> str:
    if part in TABLE_WORDS:
        return TABLE_WORDS[part]
    if part.endswith("_by"):
        return "some results for --by"
    if part.startswith("robustness"):
        return "some results on corrupted images"
    if (group := TABLES[part].group if part in TABLES else part) in GROUP_WORDS:
        return GROUP_WORDS[group]
    return part if " " in part else f"`{part}`"


def left_out_sentences(left_out: Mapping[str, str]) -> list[str]:
    """One for each reason. `left_out` gives the reason for each table, policy or method, by its name."""
    sentences = []
    for reason in dict.fromkeys(left_out.values()):
        parts = [part for part in left_out if left_out[part] == reason]
        names = list(dict.fromkeys(_words(part) for part in parts if part not in POLICIES))
        if policies := [f"`{part}`" for part in parts if part in POLICIES]:
            names.append(f"the {'policy' if len(policies) == 1 else 'policies'} {in_words(policies)}")
        why = f"each {reason.removeprefix('it ')}" if reason.startswith("it ") and len(parts) > 1 else reason
        sentences.append(f"{capitalised('; '.join(names))} ({why}).")
    return sentences
