"""From an inputs file, or a description of one, to a call of the model."""
