"""Selects units, and runs them in worker processes."""
