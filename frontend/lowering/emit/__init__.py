"""Emits a step graph as an MLIR module."""
