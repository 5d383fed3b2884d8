"""What each page of the docs expects to find in its folder: `prepare(folder)`, by page name."""
