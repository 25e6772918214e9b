"""Numerical and sorting algorithms that the rules share."""
