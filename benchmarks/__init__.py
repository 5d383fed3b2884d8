"""shardpipe measured beside other loaders, on Linux.

Run `python -m benchmarks.loaders`, `python -m benchmarks.conversion` or
`python -m benchmarks.memory` from the checkout; each takes `--help`.
"""
