"""Checks of one side of a decision: the data it read, the model that made it, the cost of its action."""

from .builtin import DataAuditor, HarnessAuditor, ModelAuditor
from .composite import Composite, CompositeReport
from .spans import Report

__all__ = ["Composite", "CompositeReport", "DataAuditor", "HarnessAuditor", "ModelAuditor", "Report"]
