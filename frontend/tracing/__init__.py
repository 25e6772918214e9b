"""Traces a callable with `torch.export`."""
