"""Tests of `shardpipe.cli`."""
