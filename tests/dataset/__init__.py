"""Tests of `shardpipe.dataset`."""
