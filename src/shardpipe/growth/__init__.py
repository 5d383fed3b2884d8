"""Changing a dataset that exists: appends, updates and deletions, each of them a new version."""
