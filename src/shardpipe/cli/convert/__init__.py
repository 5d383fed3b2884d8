"""`shardpipe convert`, with one module per input format."""

from shardpipe.cli.common import new_app
from shardpipe.cli.convert.job import converter
from shardpipe.cli.convert.librispeech import librispeech

app = new_app(
    """Pack a corpus into tar shards with an index.

    \b
    Example:
      shardpipe convert librispeech LibriSpeech/ shards/ --subsets dev-clean
    """
)
for command in (librispeech,):
    app.command()(converter(command))
