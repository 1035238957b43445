"""How ops are broken up before Inductor sees them."""
