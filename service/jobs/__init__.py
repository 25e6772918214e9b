"""The queue, and the executors that run its jobs. Nothing here trusts a worker."""
