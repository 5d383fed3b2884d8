"""Batches for a trainer: `Stream`, `Collate` and `gather`.

A `Schedule` says which samples each step has, and a `Pipeline` reads them and makes the batch.
Neither keeps a position: a `Cursor` does, which a `Stream` shares with its `Loader`.

`shardpipe.plan` explains the terms that both packages use, such as lane, sizing and filler.
"""
