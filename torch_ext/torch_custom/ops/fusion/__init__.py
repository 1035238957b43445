"""The ops that compiled code calls."""
