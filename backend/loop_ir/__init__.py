"""The loop IR: loop nests over buffers, the form that the tuned pipeline rewrites."""
