"""Moved to steps/independence.py."""

from torchkiln.frontend.lowering.steps.independence import NotBatchable, batch_axes

__all__ = ["Entangled", "batch_axes"]

Entangled = NotBatchable
