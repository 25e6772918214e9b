"""Reading a store in tests."""


def queued_ids(store):
    """The jobs that have not ended, oldest first."""
    with store.engine.connect() as connection:
        return list(store.queue.state(connection).entries)
