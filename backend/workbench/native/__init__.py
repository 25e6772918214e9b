"""Compiles a lowered module to native code, and calls it through MLIR's C interface."""
