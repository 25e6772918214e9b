"""The contract of a call: its names, nesting, dtypes and sizes."""
