"""What the input formats share in finding and reading a user's files."""

from shardpipe.errors import DataError, StorageError
from shardpipe.storage import Location, Stat


def is_litter(path: str) -> bool:
    """Tell whether a relative path is what a file manager or archiver left, and no data."""
    return any(
        part.startswith("._") or part in (".DS_Store", "__MACOSX", "Thumbs.db")
        for part in path.split("/")
    )


def real_name(place: Location) -> str:
    """Return the name of a file or folder, even of one that was given as `..`."""
    return place.path.resolve().name if place.path and place.name == ".." else place.name


def read_file(file: Location, status: Stat, limit: int) -> bytes:
    """Read one sample's file, or raise ValueError where the fault is that sample's alone."""
    if status.size > limit:
        raise ValueError(f"it is larger than the limit of {round(limit / (1 << 20)):,} MiB")
    try:
        return file.read()
    except StorageError as error:
        if file.path is None:
            raise  # a failing network must not be skipped
        raise ValueError(str(error).rstrip(".")) from None


def decode_text(data: bytes, file: object, remedy: str = "Save the file as UTF-8.") -> str:
    """Return a file's text, or name the first line that is not UTF-8."""
    try:
        return data.decode("utf-8-sig")
    except UnicodeDecodeError as error:
        line = error.object.count(b"\n", 0, error.start) + 1
        raise DataError(f"{file}, line {line}: the text is not UTF-8. {remedy}") from None


def changed_meanwhile(where: str) -> DataError:
    """Word the error for input that differs between the two passes over it."""
    return DataError(f"{where} changed during the conversion. Run it again once it is complete.")
