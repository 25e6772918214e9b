"""Find the first operation at which a compiled model differs from eager. See docs/diagnosis.md."""
