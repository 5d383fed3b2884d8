"""Tests of `shardpipe.text`."""
