"""Reading and writing quantized checkpoints: ours, GGUF, and other libraries'."""
