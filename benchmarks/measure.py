"""Timing a call or a whole process."""

import os
import subprocess
import sys
from time import perf_counter


def best_of(function, seconds=0.5, most=20):
    """The result and the least time, over repeats that fill about `seconds`."""
    times = []
    while not times or (sum(times) < seconds and len(times) < most):
        started = perf_counter()
        result = function()
        times.append(perf_counter() - started)
    return result, min(times)


def command(*arguments):
    """The seconds and peak gigabytes of one `layerlens` process."""
    # Through a small launcher, since a child's peak memory starts from that of the process that forked it.
    launcher = (
        "import os, subprocess, sys, time; started = time.perf_counter(); "
        "_, status, usage = os.wait4(subprocess.Popen(sys.argv[1:], stdout=subprocess.DEVNULL).pid, 0); "
        "print(time.perf_counter() - started, usage.ru_maxrss); sys.exit(status > 0)"
    )
    line = [sys.executable, "-c", launcher, sys.executable, "-m", "layerlens", *map(str, arguments)]
    seconds, peak = map(float, subprocess.run(line, check=True, stdout=subprocess.PIPE).stdout.split())
    return seconds, peak / (1e9 if os.uname().sysname == "Darwin" else 1e6)


def report(what, ours, peers, limit=None):
    fastest = min(peers, key=peers.get)
    others = ", ".join(f"{name} {seconds:.4g} s" for name, seconds in peers.items())
    floor = f" Limit: {limit[0]} {limit[1]:.4g} s." if limit else ""
    print(
        f"{what}: layerlens {ours:.4g} s, {peers[fastest] / ours:.1f}x faster than {fastest} ({others}).{floor}",
        flush=True,
    )
