"""Tests of `shardpipe.stream`."""
