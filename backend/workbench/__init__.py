"""Any MLIR and any pipeline: read, explained, repaired, lowered in view and made native."""
