"""Model files: reading GGUF, converting to it, and fetching it from a hub."""
