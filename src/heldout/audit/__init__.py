"""Audits an exported ledger. Pure: no disk, network or clock."""

from heldout.audit.history import AuditedRun, DatasetHistory, History, Place

__all__ = ["AuditedRun", "DatasetHistory", "History", "Place"]
