"""Warnings from ops."""

import warnings

from custom_backend.runtime import native


def warn(text: str) -> None:
    """A repeated plan would not warn, so this call keeps none."""
    native.mark_uncacheable("it warns")
    warnings.warn(text, stacklevel=3)
