"""Linalg read into loop nests over buffers, the form that the tuned pipeline rewrites."""
