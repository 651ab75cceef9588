"""The public torch ops."""
