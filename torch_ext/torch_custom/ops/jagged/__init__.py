"""What jagged nested tensors need, on their values and offsets. _patches/pytorch/jagged.py calls it."""
