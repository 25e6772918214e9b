"""The bundled example models."""
