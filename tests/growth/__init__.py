"""Tests of `shardpipe.growth`."""
