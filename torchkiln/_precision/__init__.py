"""Rewrites a program's layers to the precisions that a plan gives. `_planning/` makes the plans."""
