"""Reads Linalg on tensors into loop nests."""
