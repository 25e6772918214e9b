"""Reads a file, or an object in memory, as a Model."""
