"""The stored form of a dataset: manifest, index and tar layout."""
