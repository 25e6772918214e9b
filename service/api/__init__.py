"""The HTTP layer: thin routes over `torchkiln.service.runs`."""
