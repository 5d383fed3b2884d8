"""Collators for tokenized text."""

from shardpipe.text.collate import ModelInputs

__all__ = ["ModelInputs"]
