"""Turns writes in place into pure operations."""
