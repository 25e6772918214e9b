"""The job queue, and the executors that run jobs in confined workers. Nothing here trusts a worker."""
