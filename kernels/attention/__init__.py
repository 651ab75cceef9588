"""The GPU's attention kernels, and the records that they read."""
