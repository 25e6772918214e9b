"""Hugging Face models, by folder or id. Only the command line uses this: the service fetches nothing."""
