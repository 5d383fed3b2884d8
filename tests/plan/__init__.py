"""Tests of `shardpipe.plan`."""
