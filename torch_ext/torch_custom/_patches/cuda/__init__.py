"""Patches that make "cuda" name our device. Only `as_cuda` installs them."""
