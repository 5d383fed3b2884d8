"""Give obstore what only the AWS SDK knows: profiles, single sign-on, and roles that it renews.

A profile's `region`, `endpoint_url` (also under `services`), `ca_bundle` and `addressing_style` are
used too. Keys from `storage_options` never get a session token from the environment. A renewal that
is throttled or times out is retried.
"""

import contextlib
import os
import re
import threading
from collections.abc import Iterator
from datetime import UTC, datetime, timedelta
from pathlib import Path
from typing import Any

from shardpipe.storage.helper.backends import Failure

#: What fsspec and boto3 call the options that obstore has too.
_ALIASES = {
    "key": "access_key_id",
    "secret": "secret_access_key",
    "token": "session_token",
    "endpoint_url": "endpoint",
    "endpoint_url_s3": "endpoint",
    "region_name": "region",
    "requester_pays": "request_payer",
}
_THROTTLED = ("Throttling", "ThrottlingException", "TooManyRequestsException")
_SEARCHES, _SEARCH_PAUSE = 3, 1.5
_PATIENT_SECONDS = 3  # for the metadata service, which botocore gives 1 s


def configure(
    bucket: str, given: dict[str, Any], client: dict[str, Any]
) -> tuple[dict[str, Any], "Signer | None"]:
    """Return obstore's options and, unless those hold them, the source of credentials.

    A certificate authority is added to the `client` options.
    """
    given |= given.pop("client_kwargs", {})
    pairs = ((name.lower().removeprefix("aws_"), value) for name, value in given.items())
    options = {_ALIASES.get(name, name): value for name, value in pairs if value is not None}
    profile = options.pop("profile", None)
    if "access_key_id" in options:
        # Given as options, obstore would add AWS_SESSION_TOKEN from the environment to them.
        keys = {name: options.pop(name, "") for name in ("access_key_id", "secret_access_key")}
        keys["secret_access_key"] = keys["secret_access_key"] or _variable("SECRET_ACCESS_KEY")
        keys |= {"token": options.pop("session_token", None), "expires_at": None}
        options["credential_provider"] = lambda: keys
    settled = (
        "credential_provider" in options
        or options.get("skip_signature")
        or _variable("SKIP_SIGNATURE") == "true"
        or (_variable("ACCESS_KEY_ID") and not profile)
    )
    settings = _profile_settings(profile)
    found = {
        "endpoint": _variable("ENDPOINT_URL_S3", "ENDPOINT_URL") or settings.get("endpoint_url"),
        "region": _variable("REGION", "DEFAULT_REGION") or settings.get("region"),
    }
    options = {name: value for name, value in found.items() if value} | options
    is_ip_address = re.search(r"//([\d.]+|\[.*\])(:|/|$)", options.get("endpoint", ""))
    is_virtual = settings.get("addressing_style") == "virtual" and not is_ip_address
    if is_virtual and "virtual_hosted_style_request" not in options:
        options["virtual_hosted_style_request"] = True
        if "endpoint" in options:
            options["endpoint"] = options["endpoint"].replace("://", f"://{bucket}.", 1)
    if "endpoint" in options:  # else AWS_ENDPOINT_URL_S3 would win over the option
        options["aws_endpoint_url_s3"] = options["endpoint"]
    if bundle := _variable("CA_BUNDLE") or settings.get("ca_bundle"):
        client.setdefault("root_certificate", Path(bundle).expanduser().read_bytes())
    return options, None if settled else Signer(profile)


def _variable(*names: str) -> str:
    return next(filter(None, (os.environ.get(f"AWS_{name}") for name in names)), "")


def _profile_settings(profile: str | None) -> dict[str, Any]:
    file = os.path.expanduser(_variable("CONFIG_FILE") or "~/.aws/config")
    if not (profile or _variable("PROFILE") or os.path.isfile(file)):
        return {}  # botocore takes a while to load
    session = _session(profile)
    general = session.get_scoped_config()
    services = session.full_config.get("services", {}).get(general.get("services"), {})
    return dict(general | general.get("s3", {}) | services.get("s3", {}))


def _session(profile: str | None) -> Any:
    import botocore.session

    return botocore.session.Session(profile=profile)


class Signer:
    """The credentials that botocore finds. Without any, requests are unsigned until a denial."""

    def __init__(self, profile: str | None) -> None:
        self._profile = profile
        self._lock = threading.Lock()
        self._searches, self._is_due = 0, True
        self._credentials: Any = None
        self._latest: Any = None
        self._used = threading.local()

    def renew(self) -> dict[str, Any]:
        """Renew credentials that end soon, and return the options for the next request."""
        with self._lock, _failing():
            if self._is_due:
                session = _session(self._profile)
                if self._searches:
                    session.set_config_variable("metadata_service_timeout", _PATIENT_SECONDS)
                self._credentials = session.get_credentials()
                self._searches, self._is_due = self._searches + 1, False
            self._used.search, self._used.signed = self._searches, bool(self._credentials)
            if not self._credentials:
                return {"skip_signature": True}  # the bucket may be public
            self._latest = self._credentials.get_frozen_credentials()
        return {"credential_provider": self._provide}

    def denied(self, failure: Failure) -> Failure:
        """Search again if this thread's request was unsigned: the metadata service may be slow."""
        if self._used.signed:
            return failure
        with self._lock:
            self._is_due = not self._credentials
        has_service = _variable("EC2_METADATA_DISABLED").lower() != "true"
        cause = f"{failure} to an unsigned request, since no AWS credentials were found"
        passing = has_service and self._used.search % _SEARCHES > 0
        return Failure(cause, status=403, passing=passing, wait=_SEARCH_PAUSE, hint=failure.hint)

    def _provide(self) -> dict[str, Any]:
        # botocore renews credentials 15 minutes before they end, when it is next asked for them.
        end_soon = getattr(self._credentials, "refresh_needed", lambda: False)
        with contextlib.suppress(Failure):  # within a long upload; `renew` reports it afterwards
            if end_soon():
                self.renew()
        return {
            "access_key_id": self._latest.access_key,
            "secret_access_key": self._latest.secret_key,
            "token": self._latest.token,
            "expires_at": datetime.now(UTC) + timedelta(minutes=0 if end_soon() else 10),
        }


@contextlib.contextmanager
def _failing() -> Iterator[None]:
    from botocore import exceptions as kinds

    try:
        yield
    except kinds.ClientError as error:
        code, status = error.response["Error"]["Code"], error.response["ResponseMetadata"]
        passing = code in _THROTTLED or status["HTTPStatusCode"] in (429, 500, 502, 503, 504)
        cause = f"the request for AWS credentials was answered with {code}"
        raise Failure(cause, passing=passing, hint="Check the profile's role.") from None
    except kinds.BotoCoreError as error:
        temporary = kinds.CredentialRetrievalError, kinds.ConnectionError, kinds.HTTPClientError
        passing = isinstance(error, temporary)
        cause = f"AWS credentials could not be obtained: {error}"
        raise Failure(cause, passing=passing, hint="Check the profile, or sign in again.") from None
