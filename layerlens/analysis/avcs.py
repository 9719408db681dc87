"""Anytime-valid confidence sequences for classification. Their coverage is approximate.

A Dirichlet draw is a set of gamma draws over their sum, and a sum of gammas is a gamma. So only the classes
in question are drawn one by one, and all the others as one.
"""

from collections.abc import Sequence

import numpy as np

from layerlens.analysis.conformal import CalibrationPasses, SetRule, at_label, require_enough
from layerlens.analysis.seeding import gamma, mix
from layerlens.analysis.softmax import MASKED, row_dot
from layerlens.errors import NotApplicable

STEP = 0.5
MAX_STEPS = 400
SHIFTS_PAST_SURVIVAL = (0, 0.125, 0.25, 0.5, 1, 2, 4, 8, 16, 64, 256)
REFINEMENTS = 7

# A shift to add to the logits, and a threshold on the result.
Setting = tuple[float, float]


def _concentration(logits: np.ndarray, shift: float, tau: float) -> np.ndarray:
    shifted = np.maximum(logits + np.float32(shift), MASKED)
    return shifted * (shifted >= tau)


def _total(logits: np.ndarray, shift: float, tau: float) -> np.ndarray:
    shifted = np.maximum(logits + np.float32(shift), MASKED)
    return row_dot(shifted, (shifted >= tau).astype(np.float32))


def _lumped(total: np.ndarray, keys: np.ndarray) -> np.ndarray:
    """The summed draws of the remaining classes. Their total is 0 or at least 1, but for rounding."""
    return gamma(np.maximum(total, 1), mix(keys, 0)) * (total > 0.5)


def _label_log_ratio(logits: np.ndarray, labels: np.ndarray, keys: np.ndarray, setting: Setting) -> np.ndarray:
    """One exit's factor in log R for each sample's label: infinite if the label is out."""
    own, total = _concentration(at_label(logits, labels), *setting), _total(logits, *setting)
    drawn = gamma(np.maximum(own, 1), mix(keys, labels + 1))
    ratio = np.maximum(own, 1) / np.maximum(total, 1) * (drawn + _lumped(total - own, keys)) / drawn
    return np.where(own > 0, np.log(ratio), np.inf)


def _log_ratios(cal: CalibrationPasses, settings: Sequence[Sequence[Setting]]) -> list[np.ndarray]:
    """For each layer, the label's log ratio (settings, samples) under each of that layer's settings."""

    def of_block(logits: np.ndarray, labels: np.ndarray, keys: np.ndarray) -> np.ndarray:
        jobs = ((layer, setting) for layer, of_layer in enumerate(settings) for setting in of_layer)
        return np.array([_label_log_ratio(logits[at], labels, mix(keys, at), setting) for at, setting in jobs])

    return np.split(cal.gather(of_block), np.cumsum([len(of_layer) for of_layer in settings[:-1]], dtype=int))


def _covers(log_ratios: Sequence[np.ndarray] | np.ndarray, alpha: float) -> bool:
    """Whether more than 1 - alpha of the labels stay in through every exit."""
    return bool((np.cumsum(log_ratios, axis=0) <= -np.log(alpha)).all(axis=0).mean() > 1 - alpha)


def _highest_cut(label_logits: np.ndarray, alpha: float) -> float:
    """No threshold above this can cover, since it would put too many labels out."""
    return float(np.quantile(label_logits, alpha, method="higher"))


def _smallest_shift(cal: CalibrationPasses, label_logits: np.ndarray, alpha: float) -> float:
    def first_covering(shifts: np.ndarray) -> int | None:
        ratios = np.array(_log_ratios(cal, [[(shift, 1.0) for shift in shifts]] * cal.layers))
        return next((at for at in range(len(shifts)) if _covers(ratios[:, at], alpha)), None)

    least = max(0.0, 1 - _highest_cut(label_logits.min(axis=0), alpha))
    if least == 0 and first_covering(np.zeros(1)) == 0:
        return 0.0
    coarse = least + np.array(SHIFTS_PAST_SURVIVAL)
    if not np.isfinite(least) or (found := first_covering(coarse)) is None:
        raise NotApplicable(f"no shift of the logits gives AVCS a coverage of {1 - alpha:g} on `cal`")
    fine = np.linspace(coarse[max(found - 1, 0)], coarse[found], REFINEMENTS + 1)[1:]
    return float(fine[first_covering(fine) or 0] if found else coarse[0])


def fit_avcs(cal: CalibrationPasses, alpha: float) -> SetRule:
    require_enough(len(cal.labels), alpha)
    label_logits = cal.gather(lambda logits, labels, _: at_label(logits, labels))
    shift = _smallest_shift(cal, label_logits, alpha)
    survives = label_logits.min(axis=0) + np.float32(shift) >= 1
    candidates = []
    for layer in label_logits:
        room = _highest_cut(np.where(survives, layer, -np.inf), alpha) + shift - 1
        candidates.append([(shift, 1 + STEP * step) for step in range(int(np.clip(room / STEP, 0, MAX_STEPS)) + 1)])
    ratios = _log_ratios(cal, candidates)
    current, taus = np.array([of_layer[0] for of_layer in ratios]), [1.0] * cal.layers
    for layer, of_layer in enumerate(ratios):
        for step in range(1, len(of_layer)):
            current[layer] = of_layer[step]
            if not _covers(current, alpha):
                current[layer] = of_layer[step - 1]
                break
            taus[layer] += STEP
    return SetRule(lambda logits, keys: members(logits, keys, shift, taus, alpha), {"shift": shift, "tau": taus})


def members(logits: np.ndarray, keys: np.ndarray, shift: float, taus: Sequence[float], alpha: float) -> np.ndarray:
    """The running intersection of the sets, as a mask of the logits' shape."""
    _, samples, classes = logits.shape
    mask = np.zeros((len(logits), samples * classes), bool)
    alive = np.flatnonzero(logits[0] + np.float32(shift) >= taus[0])
    log_ratio = np.zeros(len(alive), np.float32)
    for layer, tau in enumerate(taus):
        own = _concentration(logits[layer].reshape(-1)[alive], shift, tau)
        alive, log_ratio, own = alive[own > 0], log_ratio[own > 0], own[own > 0]
        (sample, label), layer_keys = np.divmod(alive, classes), mix(keys, layer)
        drawn, total = gamma(own, mix(layer_keys[sample], label + 1)), _total(logits[layer], shift, tau)
        others = _lumped(total - np.bincount(sample, own, samples), layer_keys)
        drawn_total = np.bincount(sample, drawn, samples) + others
        log_ratio += np.log(own / drawn * (drawn_total / np.maximum(total, 1))[sample])
        inside = log_ratio <= -np.log(alpha)
        alive, log_ratio = alive[inside], log_ratio[inside]
        mask[layer, alive] = True
    return mask.reshape(logits.shape)
