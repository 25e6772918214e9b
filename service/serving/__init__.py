"""Served models, from the server's side. Their workers run `torchkiln.service.worker.serving`."""
