"""The command line. Each command parses, calls one library function and prints. Heavy imports wait until then."""

import atexit
import gc
import io
import sys
from collections.abc import Callable

import typer

from layerlens.cli import deployment, importing, models, offline, planning, samples
from layerlens.errors import LayerlensError

app = typer.Typer(
    help="Where a neural network decides, whether its confidence holds there, and how to exit early.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 110},
)
COMMANDS: list[Callable[..., None]] = [
    models.demo,
    models.layers,
    models.extract,
    importing.import_,
    models.train,
    offline.analyze,
    offline.figures,
    samples.samples,
    samples.sets,
    planning.plan,
    deployment.export,
    deployment.predict,
    deployment.bench,
]
for command in COMMANDS:
    app.command(command.__name__.rstrip("_"))(command)


def main() -> None:
    # Python would otherwise search all that pandas and torch have made for garbage, as it exits.
    atexit.register(gc.freeze)
    # A class name that the terminal cannot show must not end a finished command in an error.
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        app(prog_name="layerlens")
    except (LayerlensError, OSError) as error:
        sys.exit(f"Error: {error}")
