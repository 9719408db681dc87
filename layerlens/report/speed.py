"""What `bench` and `predict` did, in plain words."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import pandas as pd

from layerlens.planning.audit import Audit
from layerlens.planning.goals import SHARES
from layerlens.report.text import grid
from layerlens.report.wording import counted
from layerlens.tables.measures import has_values
from layerlens.trace.full_model import LAST_PROBE


def _names(result: Mapping[str, Any]) -> dict[str, str]:
    """Of the rows, by their prefixes."""
    full = "full model, to the last probe" if result["full_model"] == LAST_PROBE else "full model"
    cut = f"plain cut at layer {result['cut_layer']}"
    if "speedup_over_int8" not in result:
        return {"": result["policy"], "full_": full, "cut_": cut}
    return {
        "full_": f"{full}, torch",
        "onnx_": f"{full}, ONNX Runtime",
        "int8_": f"{full}, ONNX Runtime, int8",
        "cut_": f"{cut}, int8",
        "torch_": "the run's policy, torch",
        "": f"{result['policy']}, {result['precision']}",
    }


def describe_bench(result: Mapping[str, Any]) -> str:
    formats = {"throughput": ("samples/s", ",.1f")}
    formats |= {f"latency_{name}_ms": (f"{name} ms", ".2f") for name in ("mean", "median", "p95")}
    frame = pd.DataFrame(
        {"model": name} | {key: result.get(prefix + key) for key in (*SHARES, *formats)}
        for prefix, name in _names(result).items()
        if prefix + "throughput" in result
    )
    measured = {name: (name, ".1%") for name in reversed(SHARES) if has_values(frame, name)}
    in_batches, alone = f"{result['speedup']:.2f} times the full model's throughput", result["latency_speedup"]
    if "speedup_over_int8" in result:
        in_batches += f" in torch, and {result['speedup_over_int8']:.2f} times that in int8"
        singly = f"{alone:.2f} and {result['latency_speedup_over_int8']:.2f} times as fast"
    else:
        in_batches += f" ({result['predicted_speedup']:.2f} predicted)"
        singly = f"{alone:.2f} times as fast"
    lines = [
        grid(frame, {"model": ("", "s")} | measured | formats) + "\n",
        f"In batches of {result['batch_size']}: {in_batches}.",
        f"One sample at a time, as in the ms columns: {singly} on average.",
        f"Measured on {counted(result['samples'], 'sample')}, on {result['device']}, without decoding.",
    ]
    if result["audit"]:
        lines.append(f"That includes the audit, which also sends {100 * result['audit']:g}% of the samples to the end.")
    if result["audit_alarms"]:
        lines.append("The audit raised an alarm on this data, so the full model gave some of the answers.")
    return "\n".join(lines)


def describe_predictions(frame: pd.DataFrame, output: Path, audit: Audit | None) -> str:
    shares = frame.sort_values("layer")["name"].value_counts(normalize=True, sort=False)
    left = ", ".join(f"{share:.0%} at {name}" for name, share in shares.items())
    lines = [f"Wrote {counted(len(frame), 'prediction')} to {output}. Exits: {left}."]
    if audit and audit.alarms:
        lines.insert(
            0,
            f"WARNING: this data is unlike the calibration samples, so the promise does not hold for it. After "
            f"{audit.first_alarm:,} samples, the audit found that early answers too often differ from the full "
            "model's, and the full model took over. Earlier answers may be poor. Extract and plan on data like this.",
        )
    elif audit and audit.audited:
        lines.append(
            f"Audit: {counted(audit.audited, 'sample')} also ran to the end, and {audit.disagreements:,} got another "
            f"answer there. Up to {audit.bound:.0%} is normal, and there was no alarm."
        )
    return "\n".join(lines)
