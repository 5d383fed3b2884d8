"""Tell whether a dataset has had some samples, so that appending them again adds nothing twice."""

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from shardpipe.errors import DataError
from shardpipe.format import columns, index, versions
from shardpipe.format.manifest import Manifest, read_manifest
from shardpipe.format.parts import StoredTable
from shardpipe.storage import Location
from shardpipe.writing import deleted
from shardpipe.writing.revision import digest

#: In the options of a folded or erased dataset, the names that its files can no longer give.
HAD = "had"


def names(folder: Location, manifest: Manifest) -> list[str]:
    """Name a first version by its fingerprint, and by its samples without their columns or facts."""
    wanted = [(manifest.index, _identifying(manifest))]
    wanted += [(manifest.items.parts, ["row", "start"])] if manifest.items else []
    tables = (StoredTable(folder, parts).read(own) for parts, own in wanted)
    return [manifest.fingerprint, digest(*tables)]


def names_had(folder: Location, base: Manifest, count: int | None = None) -> list[str]:
    """List the names of all that went into a dataset, or at least of what had `count` samples."""
    appends = [change.id for change in base.history if change.what == "append"]
    known = [*base.options.get(HAD, ()), *(name for id in appends for name in id.split())]
    first = read_manifest(folder) or base
    if count in (None, first.samples) and not versions.erased_up_to(base):
        known += names(folder, first)
    return sorted(set(known))


def is_repeat(
    folder: Location, base: Manifest, new: Manifest, own: list[str], rows: pa.Table
) -> bool:
    """Tell whether these index rows were added before, unless all were deleted since."""
    if set(own).isdisjoint(names_had(folder, base, new.samples)):
        return False
    keys, record = rows["key"], deleted.all_hashes(deleted.read(folder, base))
    gone = np.isin(deleted.hashes(keys.to_pylist()), record)
    if gone.any():
        # A deleted key may be there again, for this sample or for another.
        stored = StoredTable(folder, base.index)
        wanted = [name for name in _identifying(new) if name in stored.schema.names]
        there = stored.read(wanted)
        there = there.filter(pc.is_in(there["key"], keys.filter(gone).combine_chunks()))
        same = {tuple(row.values()) for row in there.to_pylist()}
        gone &= [tuple(row.values()) not in same for row in rows.select(wanted).to_pylist()]
    if gone.any() and not gone.all():
        raise DataError(
            f"These samples were added to {folder} before, and {gone.sum():,} of them were deleted "
            "since. To leave those out, pass --new-keys (new_keys=True). To bring them back, append "
            "only them."
        )
    return not gone.any()


def _identifying(manifest: Manifest) -> list[str]:
    members = sorted(columns.stored_members(manifest.fields))
    return ["key", *(index.member_column(member, "xxh3") for member in members)]
