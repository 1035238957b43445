"""`torch-custom info`, `check` and `tune`."""
