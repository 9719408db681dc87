"""Anytime-valid confidence sequences for classification. Their coverage is approximate.

A Dirichlet draw is a set of gamma draws over their sum, and a sum of gammas is a gamma. So only the classes
in question are drawn one by one, and all the others as one.
"""

from collections.abc import Iterator, Sequence

import numpy as np

from layerlens.analysis.conformal import CalibrationPasses, SetRule, at_label, require_enough
from layerlens.analysis.gamma import STRIDE, gamma
from layerlens.analysis.parallel import map_tiles, spans
from layerlens.analysis.rows import at_least, count_true, row_sum
from layerlens.analysis.seeding import mix
from layerlens.errors import NotApplicable

STEP = 0.5
MAX_STEPS = 400
SHIFTS_PAST_SURVIVAL = (0, 0.125, 0.25, 0.5, 1, 2, 4, 8, 16, 64, 256)
REFINEMENTS, SHIFTS_PER_PASS = 7, 2
RATIOS_AT_ONCE = 1 << 21

# A shift to add to the logits, and a threshold on the result.
Setting = tuple[float, float]


def _concentration(logits: np.ndarray, shift: float, tau: float) -> np.ndarray:
    return np.where(logits >= np.float32(tau - shift), logits + np.float32(shift), 0)


def _total(logits: np.ndarray, shift: float, tau: float) -> np.ndarray:
    """Each row's summed concentration: tau for every class that is in, and whatever each has above that."""
    cut = np.float32(tau - shift)
    excess = logits - cut
    inside = count_true(excess >= 0)
    return row_sum(at_least(excess, 0, out=excess)) + inside * np.float32(tau)


def _keys_at(keys: np.ndarray, layer: int | np.ndarray) -> np.ndarray:
    """Each sample's key for the draw of class 0. That of class y is y strides further, and the lump's is one back."""
    return mix(keys, layer).astype(np.uint32)


def _lumped(total: np.ndarray, keys: np.ndarray) -> np.ndarray:
    """The summed draws of the remaining classes. Their total is 0 or at least 1, but for rounding."""
    return gamma(np.maximum(total, 1), keys - STRIDE) * (total > 0.5)


def _log_ratios(
    cal: CalibrationPasses, label_logits: np.ndarray, settings: Sequence[Sequence[Setting]]
) -> list[np.ndarray]:
    """For each layer, its factor in the label's log R under each of its settings, of shape (settings, samples).

    It is infinite where the label is out.
    """
    jobs = [(layer, setting) for layer, of_layer in enumerate(settings) for setting in of_layer]
    total = cal.gather(lambda logits, *_: np.array([_total(logits[layer], *setting) for layer, setting in jobs]))
    own = np.array([_concentration(label_logits[layer], *setting) for layer, setting in jobs])
    keys = _keys_at(cal.keys, np.array([layer for layer, _ in jobs])[:, None])

    def of_tile(tile: slice) -> np.ndarray:
        mine, all_in = np.maximum(own[tile], 1), np.maximum(total[tile], 1)
        drawn = gamma(mine, keys[tile] + cal.labels.astype(np.uint32) * STRIDE)
        ratio = mine / all_in * (drawn + _lumped(total[tile] - own[tile], keys[tile])) / drawn
        return np.where(own[tile] > 0, np.log(ratio), np.inf)

    ratios = np.concatenate(map_tiles(of_tile, len(jobs), 4 * len(cal.keys)))
    return np.split(ratios, np.cumsum([len(of_layer) for of_layer in settings[:-1]], dtype=int))


def _covers(log_ratios: Sequence[np.ndarray] | np.ndarray, alpha: float) -> bool:
    """Whether more than 1 - alpha of the labels stay in through every exit."""
    return bool((np.cumsum(log_ratios, axis=0) <= -np.log(alpha)).all(axis=0).mean() > 1 - alpha)


def _highest_cut(label_logits: np.ndarray, alpha: float) -> float:
    """No threshold above this can cover, since it would put too many labels out."""
    return float(np.quantile(label_logits, alpha, method="higher"))


def _smallest_shift(cal: CalibrationPasses, label_logits: np.ndarray, alpha: float) -> float:
    def first_covering(shifts: np.ndarray) -> int | None:
        for tried in spans(len(shifts), SHIFTS_PER_PASS):
            ratios = _log_ratios(cal, label_logits, [[(shift, 1.0) for shift in shifts[tried]]] * cal.layers)
            if any(covering := [_covers(of_shift, alpha) for of_shift in np.swapaxes(ratios, 0, 1)]):
                return tried.start + covering.index(True)
        return None

    least = max(0.0, 1 - _highest_cut(label_logits.min(axis=0), alpha))
    if least == 0 and first_covering(np.zeros(1)) == 0:
        return 0.0
    coarse = least + np.array(SHIFTS_PAST_SURVIVAL)
    if not np.isfinite(least) or (found := first_covering(coarse)) is None:
        raise NotApplicable(f"no shift of the logits gives AVCS a coverage of {1 - alpha:g} on `cal`")
    fine = np.linspace(coarse[max(found - 1, 0)], coarse[found], REFINEMENTS + 1)[1:]
    return float(fine[first_covering(fine) or 0] if found else coarse[0])


def _candidate_taus(cal: CalibrationPasses, label_logits: np.ndarray, shift: float, alpha: float) -> list[np.ndarray]:
    """For each layer, the thresholds worth trying. The first is the highest that puts no more classes out than 1."""
    cut = np.float32(1 - shift)
    lowest = cal.gather(lambda logits, *_: np.array([[z.min(where=z >= cut, initial=np.inf)] for z in logits]))
    survives, candidates = label_logits.min(axis=0) >= cut, []
    for of_labels, least in zip(label_logits, lowest.min(axis=1), strict=True):
        room = _highest_cut(np.where(survives, of_labels, -np.inf), alpha) + shift - 1
        taus = 1 + STEP * np.arange(int(np.clip(room / STEP, 0, MAX_STEPS)) + 1)
        harmless = np.count_nonzero((taus - shift).astype(np.float32) <= least)
        candidates.append(taus[harmless - 1 :])
    return candidates


def _ratios_by_layer(
    cal: CalibrationPasses, label_logits: np.ndarray, shift: float, candidates: Sequence[np.ndarray]
) -> Iterator[np.ndarray]:
    """`_log_ratios` under each layer's candidates, with those of only a few layers in memory at once."""
    most = max(map(len, candidates))
    for layers in spans(cal.layers, RATIOS_AT_ONCE // (most * len(cal.keys))):
        settings: list[list[Setting]] = [[] for _ in candidates]
        settings[layers] = [[(shift, float(tau)) for tau in taus] for taus in candidates[layers]]
        yield from _log_ratios(cal, label_logits, settings)[layers]


def _highest_taus(cal: CalibrationPasses, label_logits: np.ndarray, shift: float, alpha: float) -> list[float]:
    """From the first exit to the last, each threshold rises for as long as the labels stay covered at all exits."""
    candidates, limit = _candidate_taus(cal, label_logits, shift, alpha), -np.log(alpha)
    at_one = _log_ratios(cal, label_logits, [[(shift, 1.0)]] * cal.layers)
    # The most that the later exits, with their thresholds still at 1, will add to a label's log R.
    ahead = np.zeros(label_logits.shape, np.float32)
    for layer in range(cal.layers - 1, 0, -1):
        ahead[layer - 1] = np.maximum(ahead[layer] + at_one[layer][0], 0)
    so_far, taus = np.zeros(len(cal.keys), np.float32), []
    for layer, ratios in enumerate(_ratios_by_layer(cal, label_logits, shift, candidates)):
        covers = (so_far + ratios[1:] + ahead[layer] <= limit).mean(axis=1) > 1 - alpha
        steps = int(np.logical_and.accumulate(covers).sum())
        taus.append(float(candidates[layer][steps]))
        so_far += ratios[steps]
        so_far[so_far > limit] = np.inf
    return taus


def fit_avcs(cal: CalibrationPasses, alpha: float) -> SetRule:
    require_enough(len(cal.labels), alpha)
    cal = cal.sample
    label_logits = cal.gather(lambda logits, labels, _: at_label(logits, labels))
    shift = _smallest_shift(cal, label_logits, alpha)
    taus = _highest_taus(cal, label_logits, shift, alpha)
    return SetRule(lambda logits, keys: members(logits, keys, shift, taus, alpha), {"shift": shift, "tau": taus})


def members(logits: np.ndarray, keys: np.ndarray, shift: float, taus: Sequence[float], alpha: float) -> np.ndarray:
    """The running intersection of the sets, as a mask of the logits' shape."""
    _, samples, classes = logits.shape
    mask = np.zeros((len(logits), samples * classes), bool)
    alive = np.flatnonzero(logits[0] >= np.float32(taus[0] - shift))
    ratio, inside, starts = np.ones(len(alive), np.float32), np.ones(len(alive), bool), np.arange(samples + 1) * classes
    for layer, tau in enumerate(taus):
        own = logits[layer].reshape(-1).take(alive, mode="wrap")
        if len(kept := np.flatnonzero(inside & (own >= np.float32(tau - shift)))) < len(alive):
            alive, ratio, own = alive.take(kept), ratio.take(kept), own.take(kept)
        own += np.float32(shift)
        # `alive` ascends, so each sample's classes are one stretch of it.
        counts = np.diff(np.searchsorted(alive, starts))
        layer_keys, total = _keys_at(keys, layer), _total(logits[layer], shift, tau)
        row_keys = layer_keys - starts[:-1].astype(np.uint32) * STRIDE
        drawn = gamma(own, np.repeat(row_keys, counts) + alive.astype(np.uint32) * STRIDE)
        drawn_total = _sums(drawn, counts) + _lumped(total - _sums(own, counts), layer_keys)
        ratio *= np.divide(own, drawn, out=own)
        ratio *= np.repeat((drawn_total / np.maximum(total, 1)).astype(np.float32), counts)
        mask[layer][alive] = inside = ratio <= np.float32(1 / alpha)
    return mask.reshape(logits.shape)


def _sums(values: np.ndarray, counts: np.ndarray) -> np.ndarray:
    """Of consecutive stretches of these lengths."""
    sums = np.zeros(len(counts))
    sums[counts > 0] = np.add.reduceat(values, (np.cumsum(counts) - counts)[counts > 0])
    return sums
