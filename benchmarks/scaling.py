"""How the offline commands grow: each on one trace, and on ten times its layers, samples and classes.

python benchmarks/scaling.py [COMMAND...] [--along AXIS...]
"""

import argparse
import os
import tempfile
from pathlib import Path

import inputs
from measure import command

BASE = (12, 10_000, 10)
GROWN = {
    "layers": (120, 10_000, 10),
    "samples": (12, 100_000, 10),
    "classes": (12, 10_000, 100),
    "deep": (200, 4000, 10),
}
# `analyze` names its groups, since by default it does more on a small trace than on a large one.
COMMANDS = {
    "plan": "plan --max-drop 0.02",
    "analyze": "analyze --only calibration,decisions,policies,anytime,sets",
    "calibrators": "analyze --only calibrators",
    "samples": "samples",
    "sets": "sets",
    "figures": "figures",
}


def timed(shape, commands, seed):
    """Each command's seconds and peak gigabytes."""
    with tempfile.TemporaryDirectory() as name:
        inputs.on_disk(folder := Path(name), *shape, seed)
        os.sync()
        run = folder / "run"
        measured = {"import": command("import", folder / "logits.npy", "--labels", folder / "labels.npy", "-o", run)}
        return measured | {each: command(*COMMANDS[each].split(), run) for each in commands}


def main(seed=0, commands=COMMANDS, along=GROWN):
    base = timed(BASE, commands, seed)
    for shape in (BASE, *(GROWN[axis] for axis in along)):
        measured = base if shape == BASE else timed(shape, commands, seed)
        print(" x ".join(f"{size:,}" for size in shape))
        for name, (seconds, peak) in measured.items():
            print(f"  {name:12} {seconds:6.2f} s {seconds / base[name][0]:5.1f}x {peak:5.2f} GB", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("commands", nargs="*", default=list(COMMANDS), help=", ".join(COMMANDS))
    parser.add_argument("--along", nargs="*", default=list(GROWN), choices=list(GROWN))
    main(**vars(parser.parse_args()))
