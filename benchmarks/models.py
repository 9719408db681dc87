"""The commands that run a model, as whole processes and from Python, on a few hundred images of DATA."""

import tempfile

from measure import best_of, command

import layerlens as ll
from layerlens.extract import extract

MODEL, IMAGES = "resnet18.tv_in1k", 400


def main(data):
    with tempfile.TemporaryDirectory() as name:
        run, policy = f"{name}/run", {"policy": "confidence", "threshold": 0.7}
        named = [text for key, value in policy.items() for text in (f"--{key}", value)]
        for line, call in (
            (
                ("extract", MODEL, data, "-o", run, "--limit", IMAGES),
                lambda: extract(MODEL, data, f"{name}/other", limit=IMAGES),
            ),
            (("bench", run, data, *named), lambda: ll.runtime.bench(ll.runtime.load(run, **policy), data)),
        ):
            print("{}: {:.1f} s, {:.2f} GB.".format(line[0], *command(*line)), end=" ")
            result, seconds = best_of(call, 0)
            print(f"From Python: {seconds:.1f} s", flush=True)
        print(f"Speed-up: {result['speedup']:.2f}, {result['predicted_speedup']:.2f} predicted.")
