"""Runs a lowering from files, and writes its steps and its report."""
