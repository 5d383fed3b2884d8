"""Shards of another writer, plain and compressed, and a module with a transform."""

import gzip

from tests.tars import picture, write_tar


def prepare(folder):
    for shard in range(4):
        members = [
            (f"{shard}-{n}.{extension}", data)
            for n in range(8)
            for extension, data in (("cls", b"%d" % n), ("jpg", picture("JPEG")))
        ]
        file = write_tar(folder / f"old/train-{shard:03d}.tar", members)
        (folder / f"train-{shard:03d}.tar.gz").write_bytes(gzip.compress(file.read_bytes()))
    (folder / "prepare.py").write_text(
        "def label_only(sample):\n    return {'cls': sample['cls']}\n"
    )
