"""How each loop nest is tiled and vectorised."""
