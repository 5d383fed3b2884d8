"""The helper process: the only code that makes remote requests."""
