"""Measures, layer by layer, what a lower precision does to one batch."""

from halfstep._audit.procedure import audit
from halfstep._audit.report import AuditReport

__all__ = ["AuditReport", "audit"]
