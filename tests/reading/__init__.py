"""Tests of `shardpipe.reading`."""
