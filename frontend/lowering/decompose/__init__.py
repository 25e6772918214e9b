"""Decomposes a program into steps, by tracing the decompositions of its operations."""
