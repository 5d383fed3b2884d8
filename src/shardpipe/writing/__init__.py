"""Write datasets and change them: from a source, through shards, to one commit."""
