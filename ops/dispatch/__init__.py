"""Takes a checked call to its back end."""
