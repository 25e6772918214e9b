"""Loads and calls native code, with neither torch nor torch-mlir."""
