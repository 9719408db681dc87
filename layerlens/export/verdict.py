"""An export in plain words."""

import pandas as pd

from layerlens.export.steps import Exported
from layerlens.report.text import grid, wrapped

# A smaller gain is not worth the trouble of exits.
WORTHWHILE = 1.05


def describe_export(exported: Exported) -> str:
    card, precision = exported.card, exported.card.precision
    lines = [card.promise, "That promise is about this file."]
    if exported.int8_share == 1:
        lines.append("It runs in int8, and the promise covers what that rounding loses too.")
    elif exported.int8_share:
        lines.append(f"{exported.int8_share:.0%} of its layers run in int8. The rest lose too much, and stay in float.")
    elif exported.asked_for_int8:
        lines.append("It is in float, because int8 could not meet the goal at a lower cost.")
    timed = f"in batches of {card.batch_size} on {exported.engine}"
    if card.exits == (len(card.layers) - 1,):
        lines.append(f"Exits add nothing for this goal, so the file is the whole model in {precision}.")
    elif exported.speedup < WORTHWHILE:
        lines.append(f"Exits add nothing to {precision}: it has {exported.speedup:.2f} times the speed, {timed}.")
    else:
        lines.append(f"It is {exported.speedup:.1f} times as fast as the same without exits, {timed}.")
    exits = pd.DataFrame(
        {"layer": card.exits, "name": [card.layers[at] for at in card.exits], "share": exported.shares}
    )
    formats = {"layer": ("layer", "d"), "name": ("name", "s"), "share": ("leave here", ".1%")}
    size = exported.path.stat().st_size / 1e6
    return "\n".join([*map(wrapped, lines), "", grid(exits, formats), "", f"Wrote {exported.path} ({size:,.1f} MB)."])
