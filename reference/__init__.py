"""float64 twins of the ops, sharing no code with them."""
