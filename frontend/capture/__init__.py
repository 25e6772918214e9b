"""Captures a Model, for one kind of call, as a Program."""
