"""Moved to steps/."""
