"""The same questions, put to other libraries."""

import numpy as np
import relplot
import torch
from mapie.classification import SplitConformalClassifier
from netcal.metrics import ECE
from netcal.scaling import LogisticCalibration
from probmetrics.calibrators import VectorScalingCalibrator, get_calibrator
from probmetrics.distributions import CategoricalLogits
from scipy.special import softmax
from sklearn.base import BaseEstimator, ClassifierMixin
from sklearn.calibration import _TemperatureScaling
from sklearn.isotonic import IsotonicRegression
from sklearn.metrics import roc_auc_score
from torchmetrics.functional.classification import binary_auroc, binary_calibration_error, multiclass_calibration_error


def torchmetrics_ece(logits, labels):
    tensors = torch.from_numpy(logits), torch.from_numpy(labels)
    return multiclass_calibration_error(*tensors, logits.shape[1], n_bins=15, validate_args=False).item()


def netcal_ece(logits, labels):
    return ECE(15).measure(torch.from_numpy(logits).softmax(dim=1).numpy(), labels)


def sklearn_temperature(logits, labels):
    return 1 / float(_TemperatureScaling().fit(logits, labels).beta_)


def probmetrics_temperature(logits, labels):
    calibrator = get_calibrator("temp-scaling")
    calibrator.fit_torch(CategoricalLogits(torch.from_numpy(logits)), torch.from_numpy(labels))
    return 1 / float(calibrator.invtemp_)


def _softmax(logits):
    """By torch, which is several times faster than SciPy."""
    return torch.from_numpy(logits).softmax(dim=1)


def _outcomes(logits, labels):
    confidence, prediction = _softmax(logits).max(dim=1)
    return confidence.numpy(), prediction.numpy() == labels


def relplot_smooth(logits, labels):
    confidence, correct = _outcomes(logits, labels)
    return relplot.smECE(confidence.astype(float), correct.astype(float))


def kumar_debiased(logits, labels):
    import calibration as kumar

    return kumar.lower_bound_scaling_ce(_softmax(logits).numpy(), labels, 2, True, 15, mode="top-label")


def kumar_classwise(logits, labels):
    import calibration as kumar

    return kumar.get_ece(_softmax(logits).numpy(), labels, mode="marginal")


def torchmetrics_classwise(logits, labels):
    columns, labels = _softmax(logits).T.contiguous(), torch.from_numpy(labels)
    return np.mean([binary_calibration_error(p, labels == k, validate_args=False) for k, p in enumerate(columns)])


def sklearn_auroc(logits, labels):
    return roc_auc_score(*_outcomes(logits, labels)[::-1])


def torchmetrics_auroc(logits, labels):
    return binary_auroc(*map(torch.from_numpy, _outcomes(logits, labels)), validate_args=False).item()


def sklearn_isotonic(logits, labels):
    """The fitted map, from confidence to accuracy."""
    lowest, highest = 1 / logits.shape[1], (len(labels) + 1) / (len(labels) + 2)
    return IsotonicRegression(y_min=lowest, y_max=highest, out_of_bounds="clip").fit(*_outcomes(logits, labels)).predict


def _probmetrics_map(calibrator, logits, labels):
    calibrator.fit_torch(CategoricalLogits(torch.from_numpy(logits)), torch.from_numpy(labels))
    return lambda z: calibrator.predict_proba_torch(CategoricalLogits(torch.from_numpy(z))).get_logits().numpy()


def probmetrics_vector(logits, labels):
    return _probmetrics_map(VectorScalingCalibrator(), logits, labels)


def probmetrics_shrunk_vector(logits, labels):
    return _probmetrics_map(get_calibrator("svs"), logits, labels)


def netcal_vector(logits, labels):
    """In float64, since in float32 its optimiser never leaves its starting point."""
    calibrator = LogisticCalibration().fit(_softmax(logits).double().numpy(), labels)
    return lambda z: np.log(calibrator.transform(_softmax(z).double().numpy()))


class _FromLogits(ClassifierMixin, BaseEstimator):
    def fit(self, logits, labels):
        self.classes_, self.n_features_in_ = np.arange(logits.shape[1]), logits.shape[1]
        return self

    def predict_proba(self, logits):
        return softmax(logits, axis=1)

    def predict(self, logits):
        return logits.argmax(axis=1)


def mapie_coverage(cal_logits, cal_labels, logits, labels):
    """With its APS score. Its RAPS also searches for a penalty, which would make it slower still."""
    model = SplitConformalClassifier(
        _FromLogits().fit(cal_logits, cal_labels), 0.95, "aps", prefit=True, random_state=0
    )
    sets = model.conformalize(cal_logits, cal_labels).predict_set(logits, {"include_last_label": "randomized"})[1]
    return sets[np.arange(len(labels)), labels, 0].mean()
