"""Kernel families: each launcher (.py) stands beside its OpenCL C (.cl)."""
