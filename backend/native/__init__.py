"""Turns the LLVM dialect into machine code, and caches it."""
