"""The OpenCL device behind torch-custom. Private to the project, and free of torch."""
