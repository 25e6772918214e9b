"""Special functions of float64 Scalars, from their series and integrals. `rules/special.py` lists them."""
