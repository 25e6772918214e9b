"""A client of the service. Imports no torch."""
