"""`shardpipe convert`, with one module per input format."""

from shardpipe.cli.common import new_app
from shardpipe.cli.convert.coco import coco
from shardpipe.cli.convert.deepspeech import deepspeech
from shardpipe.cli.convert.job import converter
from shardpipe.cli.convert.keyphrase import keyphrase
from shardpipe.cli.convert.librispeech import librispeech
from shardpipe.cli.convert.pickle import pickle
from shardpipe.cli.convert.shards import shards
from shardpipe.cli.convert.tokens import tokens
from shardpipe.cli.convert.voc import voc

app = new_app(
    """Pack a corpus into tar shards with an index.

    \b
    Example:
      shardpipe convert librispeech LibriSpeech/ shards/ --subsets dev-clean
    """
)
for command in (
    librispeech,
    deepspeech,
    pickle,
    coco,
    voc,
    tokens,
    shards,
    keyphrase,
):
    app.command()(converter(command))
