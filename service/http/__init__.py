"""HTTP plumbing: access checks, bodies, forms, error replies and the inference fast path."""
