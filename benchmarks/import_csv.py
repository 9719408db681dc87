"""Times `layerlens import` of 0.2 GB of CSV in three shapes, beside pandas, which only loads the file.

python benchmarks/import_csv.py
"""

import tempfile
from functools import partial
from pathlib import Path

import inputs
import numpy as np
import pandas as pd
import pyarrow as pa
from measure import best_of, command
from pyarrow import csv

from layerlens.importers import read_trace

SHAPES = ((1, 19_000, 1000), (12, 16_000, 100), (1, 1_650_000, 10))


def write(file, layers, samples, classes, seed):
    logits, labels = inputs.in_memory(layers, samples, classes, seed)
    table = pd.DataFrame(logits.reshape(-1, classes)).add_prefix("logit_")
    table = table.assign(id=np.tile(np.arange(samples), layers), label=np.tile(labels, layers))
    if layers > 1:
        table["layer"] = np.repeat(np.arange(layers), samples)
    csv.write_csv(pa.Table.from_pandas(table), file)


def import_into(file, run):
    read_trace(file).save(run)


def main():
    for shape in SHAPES:
        with tempfile.TemporaryDirectory() as name:
            write(file := Path(name, "cached.csv"), *shape, seed=int(np.random.default_rng().integers(1 << 30)))
            seconds, peak = min(command("import", file, "-o", Path(name, f"run{turn}")) for turn in range(3))
            loading = min(best_of(partial(pd.read_csv, file), 0)[1] for _ in range(3))
            inside = min(best_of(partial(import_into, file, Path(name, f"call{turn}")), 0)[1] for turn in range(3))
            print(
                f"import, {file.stat().st_size / 1e9:.2f} GB of CSV, {' x '.join(f'{size:,}' for size in shape)}: "
                f"pandas loads it in {loading:.2f} s. The command, with Python's start: {seconds:.2f} s "
                f"({seconds / loading:.1f}x), {peak:.2f} GB. From Python: {inside:.2f} s ({inside / loading:.1f}x).",
                flush=True,
            )


if __name__ == "__main__":
    main()
