"""The last check before anything is certified: does the model beat guessing at all?"""

from layerlens.analysis.chance import is_at_chance
from layerlens.trace import BaseTrace, Trace

CAUSES = (
    "The likely causes are wrong labels, another class order than the model's, or other preprocessing than it was "
    "trained with. Nothing is certified until that is put right."
)


def chance_warning(trace: BaseTrace) -> str | None:
    """What to tell the user if the model's own classifier, or the last layer, is at chance. Otherwise None."""
    return trace.cached("chance warning", lambda: _warning(trace)) if isinstance(trace, Trace) else None


def _warning(trace: Trace) -> str | None:
    answers = {"The model's own classifier": trace.baseline.prediction} if trace.baseline else {}
    answers["The last layer"] = trace.readings().prediction[-1]
    for subject, prediction in answers.items():
        # The splits can come from different files, so one alone can be wrong.
        for split in (None, "cal", "test"):
            rows = trace.rows(split, labelled=True)
            if is_at_chance(prediction[rows], trace.labels[rows]):
                accuracy = (prediction[rows] == trace.labels[rows]).mean()
                samples = f"{len(rows):,} `{split}` samples" if split else f"{len(rows):,} labelled samples"
                return (
                    f"{subject} is at chance: its accuracy of {accuracy:.1%} on {samples} is little or no better "
                    f"than guessing. {CAUSES}"
                )
    return None
