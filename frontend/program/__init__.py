"""The captured program, and the analyses of its graph."""
