"""Compare compiled results with eager's. docs/parity.md states the rules."""
