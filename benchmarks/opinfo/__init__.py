"""The parts of the operator sweep."""
