"""Tests of `shardpipe.format`."""
