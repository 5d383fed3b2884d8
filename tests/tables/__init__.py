"""Tests of `shardpipe.tables`."""
