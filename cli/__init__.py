"""The `prefixattn` command."""
