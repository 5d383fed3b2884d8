"""A remote file's URL and options: what the helper process is told, and what messages may show."""

import re
from typing import Any, NamedTuple

from shardpipe.errors import UsageError

_PARTS = re.compile(r"([^:]+)://(?:([^/]*)@)?([^/?]*)/?(.*)", re.DOTALL)
WEB_SCHEMES = ("http", "https")
AZURE_SCHEMES = ("az", "azure", "abfs", "abfss", "adl")


class Address(NamedTuple):
    """A path within a store."""

    scheme: str
    user: str  # what stood before an @, which may hold a password
    host: str
    path: str
    query: str  # which may hold a signature
    options: dict[str, Any]

    @classmethod
    def parse(cls, url: str, options: dict[str, Any]) -> "Address":
        """Split a URL. Only on the web does `?` start a query: an object's name may hold one."""
        match = _PARTS.fullmatch(url)
        assert match is not None
        scheme, user, host, path = match[1].lower(), match[2] or "", match[3], match[4]
        if not user and "@" in path and re.fullmatch(r"[^:\[]*:.*\D.*", host):  # which is no port
            raise UsageError(f"The {scheme}:// URL seems to have a / in its password. Write %2F.")
        query = ""
        if scheme in WEB_SCHEMES or path.startswith("?") or re.search(r"\?[\w-]+=", path):
            path, _, query = path.partition("?")
        return cls(scheme, user, host, path.rstrip("/"), query, options)

    @property
    def _login(self) -> str:
        """What stood before an @, unless it is the name of an Azure container."""
        is_container = self.scheme in AZURE_SCHEMES and re.fullmatch(r"[a-z0-9$-]+", self.user)
        return "" if is_container else self.user

    def __str__(self) -> str:
        container = f"{self.user}@" if self.user and not self._login else ""
        return f"{self.scheme}://{container}{self.host}/{self.path}".rstrip("/")

    def __repr__(self) -> str:
        return f"<{self}>"

    def url(self, path: str) -> str:
        """Return the full URL, credentials included, of a path in this store."""
        user = f"{self.user}@" if self.user else ""
        query = f"?{self.query}" if self.query else ""
        return f"{self.scheme}://{user}{self.host}/{path}{query}"

    def join(self, relative: str) -> "Address":
        """Return the address of something below this one. `relative` is text, not URL syntax."""
        if self.scheme in WEB_SCHEMES:
            relative = relative.replace("%", "%25")
        path = f"{self.path}/{relative}"
        return self._replace(path=path.strip("/") if self.host else path)

    def redact(self, text: str) -> str:
        """Remove from a library's message whatever could be a credential."""
        text = re.sub(r"(?<=://)[^/\s]*@|\?[^\s)\"']*", "", text)
        for secret in (self._login, self.query, *map(str, self.options.values())):
            if len(secret) >= 6 and "://" not in secret:
                text = text.replace(secret, "...")
        return text


class CacheSettings(NamedTuple):
    """Where fetched ranges are kept. No folder means the helper's own, which is temporary."""

    folder: str | None
    size: int | None
