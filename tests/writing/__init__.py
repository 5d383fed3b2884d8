"""Tests of `shardpipe.writing`."""
