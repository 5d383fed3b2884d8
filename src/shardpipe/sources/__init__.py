"""One module per input format, each of which makes a `Source`."""
