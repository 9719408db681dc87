"""Arguments and options that several commands share."""

from pathlib import Path
from typing import Annotated, TypeVar

from typer import Argument, BadParameter, Option

Number = TypeVar("Number", int, float)

Model = Annotated[str, Argument(help="A timm or transformers name, a checkpoint from `train`, or file.py:function.")]
Data = Annotated[str, Argument(help="Images, text or a table; a folder with train and test; or hf://datasets/...")]
Run = Annotated[Path, Argument(help="A run folder.")]
Runs = Annotated[list[Path], Argument(metavar="RUN...", help="One or more run folders.")]
OutputRun = Annotated[Path, Option("--output", "-o", metavar="RUN", help="The run folder to write.")]
Test = Annotated[str | None, Option(metavar="DATA", help="Held-out data, halved into cal and test.")]
Limit = Annotated[int | None, Option(metavar="N", help="Take a seeded N samples from each source.")]
Label = Annotated[str | None, Option(metavar="COLUMN", help="The column with the classes.")]
Text = Annotated[str | None, Option(metavar="COLUMN[,COLUMN]", help="The column with the text, or two for pairs.")]
Keep = Annotated[str | None, Option(metavar="COLUMN,...", help="Columns to keep with the samples, for `analyze --by`.")]
Group = Annotated[
    str | None, Option(metavar="COLUMN", help="The column of patients, videos or the like. Splits keep each one whole.")
]
Taps = Annotated[
    str | None, Option(metavar="A,B,...", help="Module names (`pool` is the classifier's input), or `paper`.")
]
Device = Annotated[str | None, Option(help="cuda, cuda:N, mps or cpu. By default the first that is present.")]
BatchSize = Annotated[int | None, Option(metavar="N", help="By default, one that suits the job.")]
Seed = Annotated[int, Option(min=0, help="Seeds every random choice.")]
Overwrite = Annotated[bool, Option("--overwrite", help="Replace what was made with other settings.")]
SkipUnreadable = Annotated[bool, Option("--skip-unreadable", help="Leave out images that cannot be decoded.")]
Alpha = Annotated[float, Option(help="Sets should miss the truth this often.")]
Sequences = Annotated[int, Option(help="How many independent AVCS sequences a regression interval intersects.")]


def numbers(text: str | None, kind: type[Number]) -> list[Number] | None:
    try:
        return None if text is None else [kind(part) for part in text.split(",")]
    except ValueError:
        raise BadParameter(f"Expected numbers separated by commas, but got {text}.") from None
