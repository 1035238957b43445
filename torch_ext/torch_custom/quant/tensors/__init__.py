"""ScaledTensor, and the conversions and views that work on its codes and scales."""
