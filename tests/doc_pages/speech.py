"""LibriSpeech as a tree and as an archive."""

from tests.corpora import librispeech_archive, librispeech_tree


def prepare(folder):
    librispeech_tree(folder)
    librispeech_archive(folder, "dev-clean", folder / "dev-clean.tar.gz")
