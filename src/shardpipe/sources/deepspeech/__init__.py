"""The sample collections of Mozilla DeepSpeech: CSV lists and SDB files."""
