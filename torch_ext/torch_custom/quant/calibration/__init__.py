"""Quantization that is fitted to a model's real inputs."""
