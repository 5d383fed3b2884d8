"""Tests of `shardpipe.demo`."""
