"""Reads pasted MLIR into a module, and upgrades old syntax."""
