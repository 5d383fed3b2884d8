"""One attempt at each operation: obstore for the big stores and the web, fsspec for the rest."""

import base64
import os
import re
from collections.abc import Callable
from datetime import UTC, datetime, timedelta
from pathlib import Path
from typing import Any, NamedTuple, Protocol
from urllib.parse import unquote

import obstore.exceptions
import obstore.store

from shardpipe.storage.address import WEB_SCHEMES, Address
from shardpipe.storage.location import Stat

Span = tuple[int, int]

_S3, _GCS, _AZURE = ("s3", "s3a"), ("gs", "gcs"), ("az", "azure", "abfs", "abfss", "adl")
_WRITE_PATIENCE = 20  # a server is silent for as long as it receives a part or copies an object
_PART_RETRIES = 4  # else one failed part would start the whole upload again
#: What fsspec and boto3 call the options that obstore has too.
_S3_ALIASES = {
    "key": "access_key_id",
    "secret": "secret_access_key",
    "token": "session_token",
    "endpoint_url": "endpoint",
    "region_name": "region",
    "anon": "skip_signature",
}


class Version(NamedTuple):
    """Which state of an object an answer came from."""

    stat: Stat
    modified: float


class Backend(Protocol):
    """A store. Failures are the library's own exceptions."""

    def stat(self, path: str) -> Version | None: ...
    def files(self, path: str, recursive: bool) -> dict[str, Stat]: ...
    def folders(self, path: str) -> list[str]: ...
    def read(self, path: str, span: Span | None) -> tuple[Any, Version]: ...
    def upload(self, path: str, file: str) -> None: ...
    def write_new(self, path: str, data: bytes) -> bool: ...
    def move(self, path: str, target: str) -> None: ...
    def delete(self, path: str) -> None: ...


def connect(address: Address, stall_seconds: float, writing: bool) -> Backend:
    """Make the client for an address's store."""
    if address.scheme in (*_S3, *_GCS, *_AZURE, *WEB_SCHEMES):
        return _Obstore(address, stall_seconds, writing)
    return _Fsspec(address)


def status_of(error: Exception) -> int | None:
    """Return the HTTP status that an error stands for, if it has one."""
    if isinstance(error, FileNotFoundError):
        return 404
    denied = obstore.exceptions.PermissionDeniedError, obstore.exceptions.UnauthenticatedError
    if isinstance(error, (PermissionError, *denied)):
        return 403
    match = re.search(r"status(?: code)?:? (\d{3})\b", str(error))
    return int(match[1]) if match else None


def is_transport(error: Exception) -> bool:
    """Tell whether an error may come from the network rather than from the request itself."""
    return isinstance(error, OSError | EOFError | obstore.exceptions.GenericError)


class _Obstore:
    def __init__(self, address: Address, stall_seconds: float, writing: bool) -> None:
        options, stall = dict(address.options), timedelta(seconds=stall_seconds)
        # The default limits a whole transfer to 30 s, and gives up retrying after 3 s.
        client = {
            "allow_http": True,
            "timeout": "1h",
            "read_timeout": stall * (_WRITE_PATIENCE if writing else 1),
            "connect_timeout": stall,
        }
        client |= options.pop("client_options", {})
        retries = {"max_retries": _PART_RETRIES if writing else 0}
        common: dict[str, Any] = {"client_options": client, "retry_config": retries}
        self._web = address.scheme in WEB_SCHEMES
        self._store: Any
        if self._web:
            headers = dict(options.pop("headers", {}))
            if address.user:
                secret = base64.b64encode(unquote(address.user).encode()).decode()
                headers["Authorization"] = f"Basic {secret}"
            client |= {"default_headers": headers, **options}
            self._store = obstore.store.HTTPStore(address._replace(user="").url(""), **common)
        elif address.scheme in _S3:
            self._store = obstore.store.S3Store(address.host, **common, **_s3_options(options))
        elif address.scheme in _GCS:
            self._store = obstore.store.GCSStore(address.host, **common, **options)
        else:
            root = address._replace(query="").url("")
            options = {"sas_key": address.query, **options} if address.query else options
            self._store = obstore.store.AzureStore.from_url(root, **common, **options)

    def stat(self, path: str) -> Version | None:
        if not path:
            return None
        return _version(self._store.head(self._key(path)))

    def files(self, path: str, recursive: bool) -> dict[str, Stat]:
        path = self._key(path)
        if recursive:
            found = self._store.list(path or None).collect()
        else:
            found = self._store.list_with_delimiter(path or None)["objects"]
        prefix = f"{path}/" if path else ""
        below = (each for each in found if each["path"].startswith(prefix))
        return {each["path"][len(prefix) :]: _version(each).stat for each in below}

    def folders(self, path: str) -> list[str]:
        return list(self._store.list_with_delimiter(self._key(path) or None)["common_prefixes"])

    def read(self, path: str, span: Span | None) -> tuple[Any, Version]:
        answer = self._store.get(self._key(path), options={"range": span} if span else {})
        version = _version(answer.meta)
        return memoryview(answer.bytes()), version

    def upload(self, path: str, file: str) -> None:
        self._store.put(self._key(path), Path(file), use_multipart=False if self._web else None)

    def write_new(self, path: str, data: bytes) -> bool:
        try:
            self._store.put(self._key(path), data, mode="create", use_multipart=False)
        except (obstore.exceptions.AlreadyExistsError, obstore.exceptions.PreconditionError):
            return False
        return True

    def move(self, path: str, target: str) -> None:
        self._store.rename(self._key(path), self._key(target))

    def delete(self, path: str) -> None:
        self._store.delete(self._key(path))

    def _key(self, path: str) -> str:
        return unquote(path) if self._web else path


def _version(meta: Any) -> Version:
    modified = meta["last_modified"].timestamp()
    return Version(Stat(meta["size"], (meta["e_tag"] or str(modified)).strip('"')), modified)


def _s3_options(given: dict[str, Any]) -> dict[str, Any]:
    """Add what only the AWS SDK knows: profiles, single sign-on, and roles that it refreshes."""
    given |= given.pop("client_kwargs", {})
    names = (name.lower().removeprefix("aws_") for name in given)
    options = {
        _S3_ALIASES.get(n, n): v
        for n, v in zip(names, given.values(), strict=True)
        if v is not None
    }
    profile = options.pop("profile", None)
    endpoint = os.environ.get("AWS_ENDPOINT_URL_S3") or os.environ.get("AWS_ENDPOINT_URL")
    region = os.environ.get("AWS_REGION") or os.environ.get("AWS_DEFAULT_REGION")
    unsigned = options.get("skip_signature") or os.environ.get("AWS_SKIP_SIGNATURE") == "true"
    keyed = "access_key_id" in options or ("AWS_ACCESS_KEY_ID" in os.environ and not profile)
    configured = "AWS_PROFILE" in os.environ or os.path.exists(
        os.path.expanduser(os.environ.get("AWS_CONFIG_FILE", "~/.aws/config"))
    )
    if profile or configured or not (keyed or unsigned):  # botocore takes a while to load
        import botocore.session

        session = botocore.session.Session(profile=profile)
        settings = session.get_scoped_config()
        endpoint, region = (
            endpoint or settings.get("endpoint_url"),
            region or settings.get("region"),
        )
        if not (keyed or unsigned):
            if credentials := session.get_credentials():
                options["credential_provider"] = _provider(credentials)
            else:
                options["skip_signature"] = True  # the bucket may be public
    return {
        name: value for name, value in (("endpoint", endpoint), ("region", region)) if value
    } | options


def _provider(credentials: Any) -> Callable[[], dict[str, Any]]:
    def current() -> dict[str, Any]:
        frozen = credentials.get_frozen_credentials()
        # botocore renews credentials 15 minutes before they end, when it is next asked for them.
        ending = getattr(credentials, "refresh_needed", lambda: False)()
        return {
            "access_key_id": frozen.access_key,
            "secret_access_key": frozen.secret_key,
            "token": frozen.token,
            "expires_at": datetime.now(UTC) + timedelta(minutes=0 if ending else 10),
        }

    return current


class _Fsspec:
    def __init__(self, address: Address) -> None:
        import fsspec.core

        self._address = address
        self._system, _ = fsspec.core.url_to_fs(address.url(address.path), **address.options)

    def stat(self, path: str) -> Version | None:
        self._system.invalidate_cache()
        found = self._system.info(self._name(path))
        return None if found["type"] == "directory" else Version(_stat(found), 0)

    def files(self, path: str, recursive: bool) -> dict[str, Stat]:
        self._system.invalidate_cache()
        folder = self._name(path).rstrip("/")
        found = self._system.find(folder, maxdepth=None if recursive else 1, detail=True)
        below = {name: each for name, each in found.items() if name.startswith(f"{folder}/")}
        return {name[len(folder) + 1 :]: _stat(each) for name, each in below.items()}

    def folders(self, path: str) -> list[str]:
        found = self._system.ls(self._name(path), detail=True)
        return [each["name"] for each in found if each["type"] == "directory"]

    def read(self, path: str, span: Span | None) -> tuple[Any, Version]:
        data = self._system.cat_file(self._name(path), *(span or ()))
        if (version := self.stat(path)) is None:
            raise FileNotFoundError(path)
        return data, version

    def upload(self, path: str, file: str) -> None:
        name = self._name(path)
        self._system.makedirs(name.rpartition("/")[0], exist_ok=True)
        # Not every file system shows a file only once it is whole.
        staged = f"{name.rpartition('/')[0]}/.{name.rpartition('/')[2]}.{os.getpid()}.tmp"
        self._system.put_file(file, staged)
        self._system.mv(staged, name)

    def write_new(self, path: str, data: bytes) -> bool:
        raise NotImplementedError("this kind of store cannot settle a race between writers")

    def move(self, path: str, target: str) -> None:
        self._system.mv(self._name(path), self._name(target))

    def delete(self, path: str) -> None:
        if self.stat(path) is not None:
            self._system.rm_file(self._name(path))

    def _name(self, path: str) -> str:
        return str(self._system._strip_protocol(self._address.url(path)))  # noqa: SLF001


def _stat(found: dict[str, Any]) -> Stat:
    stamps = (
        found.get(name) for name in ("ETag", "etag", "mtime", "LastModified", "modify", "created")
    )
    return Stat(int(found["size"]), str(next(filter(None, stamps), "")))
