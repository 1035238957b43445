"""`custom-gate speed`: the time of each case beside the CPU's."""
