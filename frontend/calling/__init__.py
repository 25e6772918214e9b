"""The contract of a call, which compiled models and artifacts check alike. Imports no torch."""
