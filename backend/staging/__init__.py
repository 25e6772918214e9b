"""Cuts a function with control flow or data-dependent sizes into stages that the tuned pipeline can plan."""
