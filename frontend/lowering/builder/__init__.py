"""Builds Linalg, tensor, scf and arith operations, for the direct rules."""
