"""What docs/corpora.md expects to find."""

from tests.media_corpora import class_folders, common_voice, kaldi_folder, write_table


def prepare(folder):
    common_voice(folder / "cv-corpus/en")
    class_folders(folder / "pets")
    kaldi_folder(folder)
    write_table(folder / "calls.csv", [{"path": "audio/call0.wav", "words": "hello"}])
