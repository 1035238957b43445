"""Patches to PyTorch itself."""
