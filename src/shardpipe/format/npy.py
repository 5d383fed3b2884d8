"""Moved to `shardpipe.codecs.files.npy`."""

from shardpipe.codecs.files.npy import *  # noqa: F403
