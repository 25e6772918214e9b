"""What a model's operations would compile to, found without compiling."""
