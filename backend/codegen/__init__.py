"""Scheduled loop nests written out as vector MLIR."""
