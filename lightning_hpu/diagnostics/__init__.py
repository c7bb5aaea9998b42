"""What `GaudiCheck` and the `check` command are made of."""

from lightning_hpu.diagnostics.report import Finding, Report

__all__ = ["Finding", "Report"]
