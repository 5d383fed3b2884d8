"""Tests of `shardpipe.inputs`."""
