"""`Loader`: run a stream in a `Pool` of workers, whose batches come back through shared memory."""
