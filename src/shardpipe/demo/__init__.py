"""What `shardpipe demo` runs: a made-up corpus, and a training script to copy from."""
