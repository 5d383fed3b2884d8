"""Corpora of audio and image files: listed in tables or Kaldi folders, or lying in folders."""
