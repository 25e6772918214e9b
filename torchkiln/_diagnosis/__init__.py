"""Finds the first operation at which a compiled model parts from eager. docs/diagnosis.md tells how."""
