"""Tests of the readers of users' tables."""
