"""One call in place of a well-known project's loader: each returns a `Stream` of its batches."""

__all__: list[str] = []
