"""Batches for a trainer: `Stream`, `Loader` and `Collate`."""
