"""Settings, schemas, errors, logs and metrics: what every other part of the service uses."""
