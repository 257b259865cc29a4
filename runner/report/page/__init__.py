"""Stored rows as one HTML file that needs nothing else."""

from runner.report.page.document import of_history, of_run

__all__ = ["of_history", "of_run"]
