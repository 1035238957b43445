"""Decompositions that run before Inductor sees a graph."""
