"""A served model inside its confined worker."""
