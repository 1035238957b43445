"""Recorded verdicts, and the check of a run against them."""
