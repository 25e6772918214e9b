"""Writes an artifact as a C library: object code, tables that describe it, and the runtime in files/."""
