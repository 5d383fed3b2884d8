"""Transforms for audio and its transcripts."""

from shardpipe.speech.crop import RandomCrop
from shardpipe.speech.features import LogMel

__all__ = ["LogMel", "RandomCrop"]
