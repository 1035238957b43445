"""Dense and grouped matrix multiplication."""
