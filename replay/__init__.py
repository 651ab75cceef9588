"""Request logs run through the cache."""
