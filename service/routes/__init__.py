"""The routes: thin functions over `torchkiln.service.operations`."""
