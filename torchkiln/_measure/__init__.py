"""Timing of whole calls, and the profile of each kernel."""
