"""Sums, extremes, norms, scans and histograms."""
