"""Linear, embedding and expert layers that compute from packed weights."""
