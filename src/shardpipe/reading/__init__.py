"""Open datasets, take views of them, and read their samples."""
