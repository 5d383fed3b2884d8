"""Tests of `shardpipe.vision`."""
