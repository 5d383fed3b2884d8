"""Tests of `shardpipe.display`."""
