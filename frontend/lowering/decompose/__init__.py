"""Decomposes a program into steps, by tracing the decompositions of its operations."""

from torchkiln.frontend.lowering.decompose.program import decompose as decompose
