"""Timing a case beside the CPU, and the results of that."""
