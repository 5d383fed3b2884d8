"""File formats, as bytes to values and back. Codecs build on these."""
