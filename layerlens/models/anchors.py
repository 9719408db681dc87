"""Choosing where to tap a model: the paper's anchors, points spread by depth, names, or its own exits."""

from collections.abc import Sequence
from itertools import groupby

from timm.models.resnet import Bottleneck, ResNet
from torch import nn

from layerlens.errors import LayerlensError
from layerlens.models.entry import Tap
from layerlens.models.survey import Call, Survey

ANCHORS = 12
POOL = "pool"
PAPER = "paper"
PAPER_RESNET18 = "1.0 1.1 2.0 2.1 3.0 3.1 3.1 4.0 4.1"


def choose_taps(survey: Survey, names: Sequence[str] | None) -> list[Tap]:
    """Taps in running order. `names` are module names, with `pool` for the classifier's input, or `paper`."""
    model = survey.entry.model
    if names is not None and list(names) == [PAPER]:
        if (anchors := _paper_anchors(model, repeats=True)) is None:
            raise LayerlensError("The paper has anchors for ResNet-18 and for bottleneck ResNets only. Drop --taps.")
        return [_named(survey, name) for name in anchors]
    names = names or _paper_anchors(model, repeats=False) or _spread(survey)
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


def exit_taps(survey: Survey) -> list[Tap]:
    """For a model that returns one tensor per exit: the input of each exit's linear layer, or else its output."""
    linear_of = {
        call.output.operation: call
        for call in survey.calls
        if type(call.module) is nn.Linear and survey.counts[call.name] == 1
        if call.output and call.argument and len(call.argument.shape) == 2
    }
    taps = []
    for index, path in enumerate(survey.entry.output_paths):
        name = path[-1] if path and isinstance(path[-1], str) else f"exit{index}"
        output = Tap(name, f"outputs.{index}")
        linear = linear_of.get(survey.seen(output).operation)
        whole = linear and linear.output and linear.output.shape[1] == survey.outputs[index][0].numel()
        taps.append(Tap(name, linear.name, before=True) if linear and whole else output)
    return taps


def _named(survey: Survey, name: str) -> Tap:
    if name == POOL and f"model.{POOL}" not in survey.named and (tap := final_features(survey)):
        return tap
    return survey.tap(name)


def _paper_anchors(model: nn.Module, repeats: bool) -> list[str] | None:
    if not isinstance(model, ResNet):
        return None
    depths = [len(model.get_submodule(f"layer{stage}")._modules) for stage in (1, 2, 3, 4)]
    if depths == [2, 2, 2, 2]:
        # The pooled output is block 4.1's, so by default that block is not tapped twice.
        blocks = PAPER_RESNET18.split() if repeats else list(dict.fromkeys(PAPER_RESNET18.split()))[:-1]
    elif isinstance(model.get_submodule("layer1.0"), Bottleneck) and min(depths) >= 3:
        ends = [depth - 1 for depth in depths]
        picks = [(0, ends[0]), (0, ends[1]), (0, depths[2] // 2, ends[2]), (0, depths[3] // 2)]
        blocks = [f"{stage}.{block}" for stage, picked in enumerate(picks, 1) for block in picked]
    else:
        return None
    return ["conv1", "maxpool", *(f"layer{block}" for block in blocks), POOL]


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
    return [names[-(-step * len(names) // count) - 1] for step in range(1, count + 1)]


def _best_of(calls: list[Call]) -> Call:
    """Of calls that end with the same work done: the innermost block, or what follows a bare layer."""
    blocks = [call for call in calls if call.macs and next(call.module.children(), None) is not None]
    numbered = [call for call in blocks if call.name[-1].isdigit()]
    active = [call for call in calls if not isinstance(call.module, nn.Identity | nn.Dropout)]
    return numbered[0] if numbered else blocks[0] if blocks else (active or calls)[-1]
