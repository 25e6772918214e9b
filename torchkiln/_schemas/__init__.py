"""Options and reports as Pydantic models. Imports no torch, so the server and the client can use them."""
