"""Sequences of different lengths that lie end to end."""
