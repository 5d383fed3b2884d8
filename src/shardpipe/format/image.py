"""Moved to `shardpipe.codecs.files.image`."""

from shardpipe.codecs.files.image import *  # noqa: F403
