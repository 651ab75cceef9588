"""What the CPU kernels are built from: vectors, dtypes, functions and the block product."""
