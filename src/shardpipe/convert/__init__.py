"""Any source to shards: boundaries, writing, commit and engines."""
