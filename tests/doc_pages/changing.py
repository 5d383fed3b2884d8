"""Image-text shards with corrections, and the layouts of NeMo, lhotse and img2dataset."""

import gzip
import json

import pyarrow as pa
import pyarrow.parquet as pq

from tests.growth_corpora import captioned_shard
from tests.media_corpora import recording, write_table
from tests.project import BLOCK, ROOT
from tests.tars import write_tar

PAGE = ROOT / "docs/changing.md"


def prepare(folder):
    for number, name in enumerate(("laion/0", "laion/1", "week-52/0", "img2dataset/0")):
        captioned_shard(folder / f"{name}.tar", range(20 * number, 20 * number + 20))
    (folder / "embed.py").write_text(BLOCK.search(PAGE.read_text())[3])
    pq.write_table(pa.table({"key": ["00003"], "txt": ["Corrected"]}), folder / "fixes.parquet")
    (folder / "takedowns.csv").write_text("key\n00007\n00041\n")
    # It also lists the downloads that failed, which have no sample.
    scores = {"key": [f"{n:05d}" for n in range(60, 90)], "similarity": [n / 30 for n in range(30)]}
    pq.write_table(pa.table(scores), folder / "img2dataset/0.parquet")

    wav, names = recording(folder / "a.wav").read_bytes(), ["data_a", "data_b"]
    write_tar(folder / "nemo/audio_0.tar", [(f"{name}.wav", wav) for name in names])
    rows = [
        {"audio_filepath": f"{n}.wav", "duration": 0.2, "text": n, "shard_id": 0} for n in names
    ]
    write_table(folder / "nemo/tarred_audio_manifest.json", rows)

    facts = {"sources": [{"type": "shar", "channels": [0], "source": ""}], "sampling_rate": 16000}
    own = {"wav": wav, "json": json.dumps(facts).encode()}
    members = [(f"{name}.{kind}", data) for name in names for kind, data in own.items()]
    write_tar(folder / "shar/recording.000000.tar", members)
    cut = {"start": 0, "duration": 0.2, "channel": 0, "recording": facts, "type": "MonoCut"}
    cuts = [json.dumps({"id": n, "supervisions": [{"id": n, "text": n}], **cut}) for n in names]
    (folder / "shar/cuts.000000.jsonl.gz").write_bytes(gzip.compress("\n".join(cuts).encode()))
