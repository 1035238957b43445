"""One suite a file, named after it. See custom_gate/suite.py."""
