"""Tests of `shardpipe.sources.media`."""
