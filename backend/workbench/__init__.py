"""Lowers a user's MLIR through a built-in pipeline or their own, and records every step."""
