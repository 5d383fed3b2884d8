"""Tests of `shardpipe.storage`."""
