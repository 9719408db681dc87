"""Times every feature beside its fastest peer. Needs `pip install '.[bench]'`, and an otherwise idle machine.

    python benchmarks/run.py [PART...] [--images FOLDER] [--features RUN DATA]

Shapes and values are drawn afresh each time. `large-probes` and `scale` run only if they are named: the first takes
20 minutes, and the second 50 GB of temporary disk.
"""

import argparse

import arrays
import extraction
import large_probes
import models
import numpy as np
import processes
import scaling
import training


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("parts", nargs="*")
    parser.add_argument("--images", help="a folder of full-size JPEGs, for `extraction`")
    parser.add_argument(
        "--features", nargs=2, metavar=("RUN", "DATA"), help="an extracted run, for `probes` and `models`"
    )
    options, random = parser.parse_args(), np.random.default_rng()
    seed, drawn = int(random.integers(1 << 30)), tuple(random.integers((3, 5000, 10), (16, 20_000, 300)).tolist())
    parts = {
        "everyday": lambda: processes.everyday(seed),
        "calibration": lambda: arrays.calibration(random),
        "sets": lambda: arrays.sets(random),
        "analyze": lambda: [processes.analyze(shape, seed) for shape in (drawn, (12, 50_000, 1000))],
        "scaling": lambda: scaling.main(seed),
        "import": lambda: processes.import_forms(seed),
        "probes": lambda: arrays.probes(options.features) if options.features else print("probes: needs --features"),
        "extraction": lambda: (
            extraction.main("resnet50.tv_in1k", options.images)
            if options.images
            else print("extraction: needs --images")
        ),
        "models": lambda: models.main(options.features[1]) if options.features else print("models: needs --features"),
        "training": training.main,
        "large-probes": large_probes.main,
        "scale": lambda: processes.scale(seed),
    }
    for name in options.parts or list(parts)[:-2]:
        parts[name]()


if __name__ == "__main__":
    main()
