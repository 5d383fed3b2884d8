"""Look into a dataset: describe, check, show and time it."""
