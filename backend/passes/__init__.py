"""Passes on upstream MLIR dialects."""
