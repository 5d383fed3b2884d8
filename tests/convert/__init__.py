"""Tests of `shardpipe.convert`."""
