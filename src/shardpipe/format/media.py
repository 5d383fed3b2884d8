"""Moved to `shardpipe.codecs.files.media`."""

from shardpipe.codecs.files.media import *  # noqa: F403
