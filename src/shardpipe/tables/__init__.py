"""Readers of users' files and tables, which sources, joins and updates share."""
