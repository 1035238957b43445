"""Proves that a PyTorch device agrees with the CPU. The interface is the `custom-gate` command."""
