"""Looks for work that is slower compiled than in eager."""
