"""MLIR in, native code out. Private: nothing here is a stable interface."""
