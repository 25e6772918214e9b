"""The step graph, which lies between decomposition and emission, and its analyses. Imports no MLIR."""
