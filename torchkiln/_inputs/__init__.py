"""Read or generate inputs, and bind them to the model's arguments."""
