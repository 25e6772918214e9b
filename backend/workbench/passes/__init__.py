"""Parses, repairs and applies pass pipelines, and finds the passes that a module still needs."""
