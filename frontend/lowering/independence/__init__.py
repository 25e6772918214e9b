"""Proves that the rows of a batch do not affect each other, so that requests may be batched."""
