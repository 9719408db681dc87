"""Choosing where to tap a model: the paper's anchors, points spread by depth, names, or its own exits."""

from collections.abc import Sequence
from itertools import groupby
from math import ceil, prod

from torch import nn

from layerlens.errors import LayerlensError
from layerlens.models.adapters.base import POOL, Adapter
from layerlens.models.entry import Tap
from layerlens.models.survey import Call, Survey

ANCHORS = 12
PAPER = "paper"


def choose_taps(survey: Survey, adapter: Adapter, names: Sequence[str] | None) -> list[Tap]:
    """Taps in running order. `names` are module names, with `pool` for the classifier's input, or `paper`."""
    if names is not None and list(names) == [PAPER]:
        if (anchors := adapter.anchors(repeats=True)) is None:
            raise LayerlensError("The paper has anchors for ResNet-18 and for bottleneck ResNets only. Drop --taps.")
        return [_named(survey, name) for name in anchors]
    names = names or adapter.default_taps() or _spread(survey)
    taps = [_named(survey, name) for name in dict.fromkeys(names)]
    finished = {call.name: position for position, call in enumerate(survey.calls)}
    return sorted(taps, key=lambda tap: finished[tap.module])


def final_features(survey: Survey) -> Tap | None:
    """The input of the model's classifier, if its output comes from one."""
    output = survey.seen(survey.end)
    working = [call for call in survey.calls if call.macs and isinstance(call.module, nn.Linear | nn.Conv2d)]
    if working and (last := working[-1]).argument and survey.counts[last.name] == 1:
        is_vector = set(last.argument.shape[2:]) <= {1}
        if is_vector and last.output and last.output.macs == output.macs:
            return Tap(POOL, last.name, before=True)
    return Tap(POOL, survey.end.module) if len(output.shape) == 2 else None


def linear_before(survey: Survey, name: str) -> Tap | None:
    """The input of the linear layer whose logits the model returns, as they are or through a softmax or sigmoid."""
    return _linear_input(survey, name, survey.flow.logits_behind(survey.seen(survey.end).operation), survey.end)


def exit_taps(survey: Survey) -> list[Tap]:
    """For a model that returns one tensor per exit: the input of each exit's linear layer, or else its output."""
    taps = []
    for index, path in enumerate(survey.entry.output_paths):
        output = Tap(path[-1] if path and isinstance(path[-1], str) else f"exit{index}", f"outputs.{index}")
        taps.append(_linear_input(survey, output.name, survey.seen(output).operation, output) or output)
    return taps


def _linear_input(survey: Survey, name: str, operation: int | None, output: Tap) -> Tap | None:
    """If `operation` is a linear layer's, and `output` has all of its results."""
    for call in survey.calls:
        if type(call.module) is nn.Linear and survey.counts[call.name] == 1 and call.output and call.argument:
            is_whole = call.output.shape == (survey.batch, prod(survey.seen(output).shape[1:]))
            if is_whole and call.output.operation == operation:
                return Tap(name, call.name, before=True)
    return None


def _named(survey: Survey, name: str) -> Tap:
    if name == POOL and f"model.{POOL}" not in survey.named and (tap := final_features(survey)):
        return tap
    return survey.tap(name)


def _spread(survey: Survey) -> list[str]:
    """Up to 12 points that everything passes through, each with work of its own before it."""
    final = final_features(survey)
    end = survey.seen(final or survey.end)
    passable = survey.flow.bottlenecks(end.operation)
    calls = [
        call
        for call in survey.calls
        if call.name.startswith("model.") and survey.counts[call.name] == 1 and call.output
        if call.output.operation in passable and call.output.shape[:1] == (survey.batch,)
        if 0 < call.output.macs < end.macs + (final is None)
    ]
    points = [_best_of(list(group)) for _, group in groupby(calls, lambda call: call.output and call.output.macs)]
    names = [call.name.removeprefix("model.") for call in points]
    numbered = [name for name in names if name.rpartition(".")[2].isdigit()]
    blocks = [name for name in numbered if not name.startswith(tuple(f"{other}." for other in numbered))]
    # Whole blocks are the natural places, as long as there are enough of them.
    names = (blocks if len(blocks) >= 2 * ANCHORS // 3 else names) + ([POOL] if final else [])
    if not names:
        raise LayerlensError("Found no layer to tap in this model. Name its modules with --taps.")
    count = min(ANCHORS, len(names))
    return [names[ceil(step * len(names) / count) - 1] for step in range(1, count + 1)]


def _best_of(calls: list[Call]) -> Call:
    """Of calls that end with the same work done: the innermost block, or what follows a bare layer."""
    blocks = [call for call in calls if call.macs and next(call.module.children(), None) is not None]
    numbered = [call for call in blocks if call.name[-1].isdigit()]
    active = [call for call in calls if not isinstance(call.module, nn.Identity | nn.Dropout)]
    return numbered[0] if numbered else blocks[0] if blocks else (active or calls)[-1]
