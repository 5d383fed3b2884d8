"""Index the tar shards of other writers, which stay as they are."""
