"""Rewrites of the whole program: fusion, layout and hoisting."""
