"""Elementary functions in float32 and float64, on whole vectors. None relies on a fused multiply-add."""
