"""What sparse tensors need beyond indexing and sorting."""
