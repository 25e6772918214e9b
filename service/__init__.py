"""HTTP, jobs, workers and the store. Private: the routes are the interface."""
