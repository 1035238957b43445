"""Kernels that a compiler generates."""
