"""A second copy of a large index part, in pieces that can be read and checked alone.

The sums in its directory let a reader find a token without reading the lengths before it.
"""

import numpy as np
import pyarrow as pa
import xxhash

PIECE_ROWS = 1024
#: A part with so many rows has pieces.
PIECED_ROWS = 1 << 17
#: The file begins with one of these for each piece. `length` is the sum of that column, if any.
ENTRY = np.dtype([("offset", "<i8"), ("size", "<i8"), ("xxh3", "<u8"), ("length", "<i8")])


def encode(table: pa.Table, lengths: np.ndarray) -> tuple[bytes, str]:
    """Return the file, and the hash of its directory."""
    options, pieces = pa.ipc.IpcWriteOptions(compression="zstd", use_threads=False), []
    for start in range(0, table.num_rows, PIECE_ROWS):
        sink = pa.BufferOutputStream()
        with pa.ipc.new_stream(sink, table.schema, options=options) as writer:
            writer.write_table(table.slice(start, PIECE_ROWS).combine_chunks())
        pieces.append(sink.getvalue().to_pybytes())
    directory = np.empty(len(pieces), ENTRY)
    directory["size"] = sizes = np.array(list(map(len, pieces)))
    directory["offset"] = sizes.cumsum() - sizes + directory.nbytes
    directory["xxh3"] = list(map(xxhash.xxh3_64_intdigest, pieces))
    directory["length"] = np.add.reduceat(lengths, np.arange(0, table.num_rows, PIECE_ROWS))
    return b"".join([directory.tobytes(), *pieces]), xxhash.xxh3_64_hexdigest(directory.tobytes())


def decode(data: bytes, columns: list[int]) -> pa.Table:
    """Return the columns with these numbers of one piece. An empty list means all."""
    options = pa.ipc.IpcReadOptions(use_threads=False, included_fields=columns)
    return pa.ipc.open_stream(data, options=options).read_all()
