"""Translates TorchScript by interpreting its inlined graph under a tracer."""
