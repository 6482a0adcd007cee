"""Timeouts, retries and error messages for Hub requests, including those that transformers and datasets make.

`huggingface_hub` sends most requests without a timeout or a retry, and elsewhere waits for any reset time. So for the
duration of a `guard_hub_requests` block, `_send_request` wraps the `send` method of the libraries' shared client.
"""

import logging
import math
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from dataclasses import dataclass
from email.utils import parsedate_to_datetime
from functools import partial
from pathlib import Path
from typing import Any

from huggingface_hub import HfApi, constants, get_session, hf_raise_for_status, is_offline_mode
from huggingface_hub.errors import EntryNotFoundError, HfHubHTTPError, OfflineModeIsEnabled, RevisionResolutionError
from huggingface_hub.utils import httpx, parse_ratelimit_headers

from hf_gpt1_lstm.errors import InputError

logger = logging.getLogger(__name__)

TIMEOUT_SECONDS, UPLOAD_TIMEOUT_SECONDS = 15, 60  # for a request that has none; the Hub takes longer to commit
MAX_TIMEOUT_SECONDS = 300  # for a request that has one, as from HF_HUB_DOWNLOAD_TIMEOUT
MAX_ATTEMPTS = 5
RETRY_STATUS_CODES = {408, 429, *range(500, 600)} - {501}
DROPPED_CONNECTION_ERRORS = httpx.RemoteProtocolError, httpx.ReadError, httpx.WriteError
MAX_WAIT_SECONDS, MAX_WAIT_SECONDS_IF_CACHED = 90, 3  # the sum of one request's waits
LOGIN_ADVICE = "run `hf auth login` or set HF_TOKEN; `hf auth whoami` shows the current account"


class HubError(InputError):
    """A failed request. `response` is None if the Hub did not reply."""

    def __init__(self, message: str, response: httpx.Response | None = None) -> None:
        super().__init__(message)
        self.status_code = 0 if response is None else response.status_code
        self.error_code = None if response is None else response.headers.get("X-Error-Code")

    @property
    def is_transient(self) -> bool:
        return self.status_code == 0 or self.status_code in RETRY_STATUS_CODES


class _RequestAborted(BaseException):
    """Not an `Exception`, which the libraries would handle as a missing file, or by reading a stale cache."""


@dataclass(frozen=True)
class _Policy:
    is_offline: bool
    max_wait_seconds: float


_POLICY: ContextVar[_Policy | None] = ContextVar("hub_request_policy", default=None)
_client_lock = threading.Lock()


@contextmanager
def guard_hub_requests(
    describe_error: Callable[[HubError], str], is_offline: bool = False, max_wait_seconds: float | None = None
) -> Iterator[None]:
    """Convert a failed request in the block to a `HubError`, whose message `describe_error` completes.

    With `is_offline`, every request fails at once, so that the libraries read their caches.
    """
    policy = _Policy(is_offline, MAX_WAIT_SECONDS if max_wait_seconds is None else max_wait_seconds)
    try:
        with _wrap_client(), _POLICY.set(policy):
            yield
    except HubError:
        raise
    except (_RequestAborted, Exception) as error:
        if (hub_error := _convert_error(error)) is None:
            raise
        hub_error.args = (describe_error(hub_error),)
        raise hub_error from error


@contextmanager
def _wrap_client() -> Iterator[None]:
    """The last block to end, in any thread, restores the client."""
    client: Any = get_session()
    with _client_lock:
        if not (block_count := vars(client).get("guard_count", 0)):
            client.send = partial(_send_request, client.send)
        client.guard_count = block_count + 1
    try:
        yield
    finally:
        with _client_lock:
            client.guard_count -= 1
            if not client.guard_count:
                del client.send, client.guard_count


def _send_request(send: Callable[..., httpx.Response], request: httpx.Request, **options: Any) -> httpx.Response:
    timeout = UPLOAD_TIMEOUT_SECONDS if request.method == "PUT" or "/commit/" in request.url.path else TIMEOUT_SECONDS
    timeouts = request.extensions.get("timeout", {})
    request.extensions["timeout"] = {
        name: min(timeouts.get(name) or timeout, MAX_TIMEOUT_SECONDS) for name in httpx.Timeout(None).as_dict()
    }
    if (policy := _POLICY.get()) and policy.is_offline:
        raise OfflineModeIsEnabled(f"{request.url} is not requested, since the Hub is unavailable.")
    is_hub_request = request.url.netloc == httpx.URL(constants.ENDPOINT).netloc
    if policy and is_hub_request and isinstance(request.stream, httpx.ByteStream):
        return _send_with_retries(partial(send, request, **options), policy.max_wait_seconds)
    try:
        return send(request, **options)  # another thread's request, or a file transfer, which the client retries
    except httpx.ConnectError as error:  # on this class the client would be replaced with an unwrapped one
        raise httpx.NetworkError(str(error), request=request) from error


def _send_with_retries(send: Callable[[], httpx.Response], remaining_seconds: float) -> httpx.Response:
    attempt = 0
    while True:
        attempt += 1
        try:
            response = send()
            is_file_refused = response.status_code in (401, 403) and "/resolve/" in response.url.path
            if is_file_refused or response.status_code in RETRY_STATUS_CODES:
                response.read()
                hf_raise_for_status(response)
            return response
        except (httpx.TransportError, HfHubHTTPError) as error:
            if isinstance(error, HfHubHTTPError):
                is_retried, reset_seconds = (
                    error.response.status_code in RETRY_STATUS_CODES,
                    _get_reset_seconds(error.response),
                )
            else:  # only a dropped connection, so that an unreachable Hub costs one timeout
                is_retried, reset_seconds = isinstance(error, DROPPED_CONNECTION_ERRORS), None
            wait_seconds = 2 ** (attempt - 1) if reset_seconds is None else reset_seconds + 1
            if not is_retried or attempt == MAX_ATTEMPTS or wait_seconds > remaining_seconds:
                raise _RequestAborted from error
            logger.warning("%s Retrying in %d s.", _describe_failure(error), wait_seconds)
            remaining_seconds -= wait_seconds
            time.sleep(wait_seconds)


def _get_reset_seconds(response: httpx.Response) -> int | None:
    """From the Hub's `RateLimit` header, or from `Retry-After`, which holds seconds or a date."""
    if (rate_limit := parse_ratelimit_headers(response.headers)) and rate_limit.remaining == 0:
        return rate_limit.reset_in_seconds
    retry_after = response.headers.get("Retry-After", "").strip()
    if retry_after.isdecimal():
        return int(retry_after)
    with suppress(ValueError):
        return max(math.ceil(parsedate_to_datetime(retry_after).timestamp() - time.time()), 0)
    return None


def _convert_error(error: BaseException | None) -> HubError | None:
    """The failed request behind `error`, if there is one. The libraries' own errors omit the server's message."""
    while not isinstance(error, HfHubHTTPError | httpx.TransportError) or isinstance(error, EntryNotFoundError):
        if error is None:
            return None
        error = error.__cause__ or error.__context__
    failure = error.__cause__ if isinstance(error.__cause__, HfHubHTTPError) else error
    response = failure.response if isinstance(failure, HfHubHTTPError) else None
    reset_seconds = None if response is None else _get_reset_seconds(response)
    advice = "" if reset_seconds is None else f" It accepts requests again in {reset_seconds} seconds."
    return HubError(_describe_failure(failure) + advice, response)


def _describe_failure(error: httpx.HTTPError) -> str:
    if not isinstance(error, HfHubHTTPError):
        return f"The Hub cannot be reached ({type(error).__name__}: {error})."
    message = " ".join((error.server_message or error.response.reason_phrase).split())
    return f"The Hub replied {error.response.status_code}: {message[:1000].removesuffix('.')}."


@dataclass(frozen=True)
class HubSnapshot:
    """One commit of a repository, from which all the files of a load are read."""

    repo_id: str
    repo_type: str
    revision: str | None  # once resolved, a `ResolvedRevision`
    is_offline: bool = False  # if true, only the cache is read

    @property
    def commit(self) -> str | None:
        return getattr(self.revision, "resolved", self.revision)

    def describe_error(self, error: HubError) -> str:
        url = f"{constants.ENDPOINT}/{constants.REPO_TYPES_URL_PREFIXES.get(self.repo_type, '')}{self.repo_id}"
        if error.error_code == "GatedRepo":
            advice = f"It is gated. Request access at {url}, then {LOGIN_ADVICE}."
        elif error.error_code == "RevisionNotFound":
            advice = f"It has no branch, tag or commit {str(self.revision)!r}. They are listed at {url}."
        elif error.is_transient:
            advice = "Try again later." if error.status_code else "Check the name, or the connection."
        else:
            advice = f"Check the name. If the repository is private, {LOGIN_ADVICE}."
        return f"{self.repo_id} is neither a directory nor a loadable Hub {self.repo_type}. {error} {advice}"


def resolve_snapshot(repo_id: str, repo_type: str, revision: str | None) -> HubSnapshot:
    """The commit that `revision` names now or, if the Hub does not tell, the one that it named when it was cached."""
    api, unresolved = HfApi(), HubSnapshot(repo_id, repo_type, revision, is_offline_mode())
    resolve_revision = partial(api.resolve_revision, repo_id, repo_type=repo_type, revision=revision)
    cached_snapshot = None
    with suppress(RevisionResolutionError):
        snapshot = HubSnapshot(repo_id, repo_type, resolve_revision(local_files_only=True), is_offline=True)
        directory_name = constants.REPO_ID_SEPARATOR.join([f"{repo_type}s", *repo_id.split("/")])
        if Path(constants.HF_HUB_CACHE, directory_name, "snapshots", str(snapshot.commit)).is_dir():
            cached_snapshot = snapshot
    if unresolved.is_offline:
        return cached_snapshot or unresolved
    try:
        with guard_hub_requests(str, max_wait_seconds=MAX_WAIT_SECONDS_IF_CACHED if cached_snapshot else None):
            if (resolved_revision := resolve_revision()).resolved == revision:  # a full hash is not looked up
                api.repo_info(repo_id, repo_type=repo_type, revision=revision)
            return HubSnapshot(repo_id, repo_type, resolved_revision)
    except HubError as error:
        if error.status_code in (404, 501) and error.error_code is None:
            return unresolved  # a mirror that serves only files
        if cached_snapshot is None or error.error_code == "RevisionNotFound":
            error.args = (unresolved.describe_error(error),)
            raise
        logger.warning("%s Reading the cached copy of %s, commit %.7s.", error, repo_id, cached_snapshot.commit)
        return cached_snapshot
    except ValueError, KeyError, TypeError, AssertionError:  # not the Hub's reply, such as a proxy's login page
        return cached_snapshot or unresolved
