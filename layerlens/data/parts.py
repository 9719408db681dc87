"""The parts of a data set, and the choice of one to train on and one to hold out."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from layerlens.data.source import Source
from layerlens.data.split_names import TEST_WORDS, VALIDATION_WORDS, SplitName
from layerlens.errors import LayerlensError, some
from layerlens.progress import note

GIVE_PATHS = (
    "Give the training data's own path as DATA, and the held-out data's with --test. "
    "A pattern in quotes, such as 'data/train-*', names several files."
)


@dataclass(frozen=True)
class Part:
    """A folder, a file, a group of shards or some rows of a table. Only the parts that are chosen get opened."""

    name: str
    split: SplitName
    # Takes the feature columns to read, if they are settled already.
    open: Callable[[list[str] | None], Source]
    # See `Answers.implied`.
    implied_label: str | None = None


def choose(path: Path, parts: list[Part], columns: list[str] | None) -> tuple[Source, Source | None]:
    """The main source among the parts of `path`, and the held-out one if there is one."""
    training = _training_part(path, parts)
    if training is None:
        return _choose_without_training_part(path, parts, columns)
    main = training.open(columns)
    candidates = _held_out_parts(path, [part for part in parts if part is not training], training.split)
    if not candidates:
        _name_unused(path, parts, training)
        return main, None
    part, held_out = _first_labelled(candidates, main.columns)
    _name_unused(path, parts, training, part)
    if main.labelled.any() and not held_out.labelled.any():
        note(f"`{part.name}` has no labels. To measure accuracy on a share of `{training.name}`, give that as DATA.")
    return main, held_out


def choose_main(path: Path, parts: list[Part], columns: list[str] | None) -> Source:
    """The main source, where the held-out one comes from elsewhere."""
    training = _training_part(path, parts)
    if training is None:
        raise _no_training_data(path, parts)
    _name_unused(path, parts, training)
    return training.open(columns)


def choose_held_out(path: Path, parts: list[Part], columns: list[str] | None) -> Source:
    """The held-out source, from the parts of the path that --test names."""
    candidates = parts if len(parts) == 1 else _held_out_parts(path, parts, SplitName())
    if not candidates:
        raise LayerlensError(f"Cannot tell which of {_names(parts)} in {path} to hold out. {GIVE_PATHS}")
    part, held_out = _first_labelled(candidates, columns)
    _name_unused(path, parts, part)
    return held_out


def _training_part(path: Path, parts: list[Part]) -> Part | None:
    if len(parts) == 1:
        return parts[0]
    candidates = _plainest([part for part in parts if part.split.is_training])
    if len(candidates) > 1:
        raise LayerlensError(f"{path} has several sets of training data: {_names(candidates)}. {GIVE_PATHS}")
    return candidates[0] if candidates else None


def _held_out_parts(path: Path, parts: list[Part], training: SplitName) -> list[Part]:
    """Test data, then validation data. But a part that is named like the training data comes first."""
    candidates = []
    for words in (TEST_WORDS, VALIDATION_WORDS):
        found = _plainest([part for word in words for part in parts if part.split.word == word])
        candidates += [part for part in found if part.split.other_words == training.other_words] or found
    candidates.sort(key=lambda part: part.split.other_words != training.other_words)
    rivals = [part for part in candidates if part.split.word == candidates[0].split.word]
    if len(rivals) > 1:
        raise LayerlensError(f"{path} has several sets of held-out data: {_names(rivals)}. {GIVE_PATHS}")
    return candidates


def _plainest(parts: list[Part]) -> list[Part]:
    """Without those whose name adds words to another's, as `test_corrupted` does to `test`."""
    return [part for part in parts if not any(other.split.other_words < part.split.other_words for other in parts)]


def _first_labelled(parts: list[Part], columns: list[str] | None) -> tuple[Part, Source]:
    """Benchmarks often publish `test` without labels, and then `val` is the held-out set."""
    opened = []
    for part in parts:
        source = part.open(columns)
        if source.labelled.any():
            return part, source
        opened.append(source)
    return parts[0], opened[0]


def _choose_without_training_part(
    path: Path, parts: list[Part], columns: list[str] | None
) -> tuple[Source, Source | None]:
    """Validation data stands in for training data, so that the test data stays held out."""
    if not all(part.split.is_held_out for part in parts):
        raise _no_training_data(path, parts)
    candidates = _held_out_parts(path, parts, SplitName())
    part, source = _first_labelled(candidates, columns)
    stand_in = candidates[-1]
    if part.split.word not in VALIDATION_WORDS and stand_in.split.word in VALIDATION_WORDS:
        main = stand_in.open(source.columns)
        if main.labelled.any():
            note(f"{path} has no training data, so `{stand_in.name}` stands in for it, and `{part.name}` is held out.")
            _name_unused(path, parts, stand_in, part)
            return main, source
    _name_unused(path, parts, part)
    return source, None


def _no_training_data(path: Path, parts: list[Part]) -> LayerlensError:
    return LayerlensError(f"Cannot tell which of {_names(parts)} in {path} is the training data. {GIVE_PATHS}")


def _name_unused(path: Path, parts: list[Part], *used: Part) -> None:
    if unused := [part for part in parts if part not in used]:
        note(f"In {path}, using {_names(list(used))}. Not used: {_names(unused)}. To use one, give its own path.")


def _names(parts: list[Part]) -> str:
    return some(f"`{part.name}`" for part in parts)
