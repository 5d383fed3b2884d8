"""Tests of `shardpipe.sources`."""
