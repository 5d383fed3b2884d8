"""`shardpipe convert`: each command lists a source, and hands it to a `Job`."""

from shardpipe.cli.common import new_app
from shardpipe.cli.convert.detection import coco, voc, yolo
from shardpipe.cli.convert.folder import folder
from shardpipe.cli.convert.job import converter
from shardpipe.cli.convert.keyphrase import keyphrase
from shardpipe.cli.convert.pickle import pickle
from shardpipe.cli.convert.shards import shards
from shardpipe.cli.convert.speech import deepspeech, kaldi, librispeech
from shardpipe.cli.convert.table import table
from shardpipe.cli.convert.tokens import tokens

app = new_app(
    """Pack a corpus into tar shards with an index.

    If a conversion is interrupted, run it again. It keeps the finished shards whose input is unchanged.

    \b
    What you have                                              Command
      Common Voice, a NeMo manifest, Hugging Face Parquet,
        metadata.csv, or any table of audio or images          table
      Images or audio in class folders, or beside captions     folder
      wav.scp, segments and text                               kaldi
      LibriSpeech, or DeepSpeech's CSV and SDB files           librispeech, deepspeech
      Images with boxes                                        coco, voc, yolo
      Text or token ids in JSON Lines, Parquet or Arrow        tokens
      Pickled arrays                                           pickle
      Tar shards to rewrite or transform                       shards
      Anything else                                            shardpipe.write() in Python

    \b
    Example:
      shardpipe convert table train.tsv shards/train
    """
)
_IMAGES, _AUDIO = ["max_side"], ["sample_rate"]
for command in (
    converter(table, _IMAGES + _AUDIO),
    converter(folder, _IMAGES + _AUDIO),
    converter(kaldi, _AUDIO),
    converter(librispeech, _AUDIO),
    converter(deepspeech),  # which resamples before it sorts
    converter(coco, _IMAGES),
    converter(voc, _IMAGES),
    converter(yolo, _IMAGES),
    converter(tokens, ["columns"]),
    converter(pickle),
    converter(shards, [*_IMAGES, *_AUDIO, "columns"]),
    converter(keyphrase),
):
    app.command()(command)
