"""Adapters for other libraries' calls. Each imports its host only when it is used."""
