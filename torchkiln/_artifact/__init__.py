"""A compiled model in one file, as docs/artifacts.md lays it out. Only `saving` needs torch."""
