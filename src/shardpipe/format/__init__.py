"""The stored form of a dataset: manifest, index, tar layout and codecs."""
