"""Tests of `shardpipe.inspection`."""
