"""Moved to `shardpipe.codecs.files.audio`."""

from shardpipe.codecs.files.audio import *  # noqa: F403
