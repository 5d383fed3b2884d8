"""Tests of `shardpipe.speech`."""
