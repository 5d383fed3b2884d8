"""Tests of `shardpipe.loader`."""
