"""Files, memory and the cache folder. Imports no torch."""
