"""Runs PyTorch's own device-generic test files, which the user supplies, as units of the gate."""
