"""The same questions, put to other libraries."""

import numpy as np
import torch
from mapie.classification import SplitConformalClassifier
from netcal.metrics import ECE
from probmetrics.calibrators import get_calibrator
from probmetrics.distributions import CategoricalLogits
from scipy.special import softmax
from sklearn.base import BaseEstimator, ClassifierMixin
from sklearn.calibration import _TemperatureScaling
from torchmetrics.functional.classification import multiclass_calibration_error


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
