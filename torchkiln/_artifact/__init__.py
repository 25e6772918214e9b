"""A compiled model in one file, as docs/artifacts.md lays it out.

saving, describing and rules write one, with torch. The other modules load and call one, without.
"""
