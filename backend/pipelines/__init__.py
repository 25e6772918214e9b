"""The tuned and reference pipelines."""
