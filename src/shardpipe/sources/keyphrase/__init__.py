"""Keyphrase corpora and BERT-KPE's files, as the features of one of its five model classes."""
