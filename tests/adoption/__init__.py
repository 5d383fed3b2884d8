"""Tests of reading other writers' shards."""
