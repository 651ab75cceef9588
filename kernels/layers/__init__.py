"""The GPU's kernels for the layers around attention."""
