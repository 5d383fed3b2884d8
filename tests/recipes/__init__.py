"""Tests of `shardpipe.recipes`."""
