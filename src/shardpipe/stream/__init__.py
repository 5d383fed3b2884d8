"""Batches for a trainer: `Stream`, `Loader`, `Collate` and `gather`.

A `Schedule` says which samples each step has, and a `Pipeline` reads them and makes the batch.
Neither keeps a position: a `Cursor` does, which a `Stream` shares with its `Loader`. A `Loader` runs
the pipeline in a `Pool` of workers, which send batches back through slots of shared memory.

`shardpipe.plan` explains the terms that both packages use, such as lane, sizing and filler.
"""
