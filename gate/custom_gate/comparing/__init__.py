"""Runs one case on the CPU and on the device, and decides whether they agree."""
