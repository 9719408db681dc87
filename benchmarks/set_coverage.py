"""Mean coverage and size of the prediction sets over resplits of a run, and the time that they take.

python benchmarks/set_coverage.py RUN [RESPLITS]
"""

import sys
from time import perf_counter

import numpy as np
import pandas as pd

import layerlens as ll


def main(run, resplits="200"):
    trace = ll.load(run)
    logits, tables, seconds = trace.logits(), [], {"avcs": [], "nested": []}
    for seed in range(int(resplits)):
        resplit = ll.Trace.from_logits(logits, trace.labels, seed=seed)
        for method, times in seconds.items():
            started = perf_counter()
            tables.append(ll.tables.sets(resplit, method=method, seed=seed))
            times.append(perf_counter() - started)
    means = pd.concat(tables).groupby(["method", "layer"])[["coverage", "size"]].mean()
    for method, times in seconds.items():
        coverage, size = means.loc[method, "coverage"], means.loc[method, "size"]
        print(
            f"{method}: coverage {coverage.iloc[-1]:.4f} at the last exit, at least {coverage.min():.4f}; "
            f"mean size {size.mean():.2f}; fit and sets in {np.median(times):.3f} s"
        )
    print(f"nested is {1 - means.loc['nested', 'size'].mean() / means.loc['avcs', 'size'].mean():.1%} smaller")


if __name__ == "__main__":
    main(*sys.argv[1:])
