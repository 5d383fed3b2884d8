"""Run the command line as `python -m shardpipe`."""

from shardpipe.cli import main

if __name__ == "__main__":
    main()
