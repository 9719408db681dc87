"""Certified exit policies: planning one, its file, and its audit."""

from layerlens.planning.audit import Audit, AuditAlarm
from layerlens.planning.certify import NotCertified, certify_among, plan
from layerlens.planning.policy import Policy
from layerlens.planning.variants import choosing_rows, forecast_cost, passes_again

__all__ = [
    "Audit",
    "AuditAlarm",
    "NotCertified",
    "Policy",
    "certify_among",
    "choosing_rows",
    "forecast_cost",
    "passes_again",
    "plan",
]
