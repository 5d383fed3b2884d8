"""Readers of CSV, TSV, JSON Lines, Parquet and Arrow files, which several sources share."""
