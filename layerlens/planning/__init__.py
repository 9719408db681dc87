"""Certified exit policies: planning one, and its file."""

from layerlens.planning.certify import NotCertified, plan
from layerlens.planning.policy import Policy

__all__ = ["NotCertified", "Policy", "plan"]
