"""Lowers a captured program to the MLIR that the backend compiles. `pipeline.lower` is the entry point.

    Program --decompose/--> steps/ --emit/--+-- Torch dialect --torch-mlir--> TOSA, if emit/tosa.py allows
                                            +-- its rule in rules/ ---------> Linalg, otherwise

`decompositions/` rewrites operations as simpler ones, in PyTorch. `rules/` is written with `builder/`.
"""
