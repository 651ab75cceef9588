"""How a CPU kernel is defined, launched on threads and recorded."""
