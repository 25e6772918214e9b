"""The processes that touch uploads. The server never imports this package."""
