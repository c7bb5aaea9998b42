"""Watches steps for what makes a card slow. `GaudiCheck` and the `check` command report its findings."""

from lightning_hpu.diagnostics.report import Finding, Report

__all__ = ["Finding", "Report"]
