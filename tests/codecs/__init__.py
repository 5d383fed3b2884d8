"""Tests of `shardpipe.codecs`."""
