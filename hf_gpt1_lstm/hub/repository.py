"""A repository that `push` writes to: its creation, its visibility, and a commit that replaces no edited file."""

import hashlib
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from huggingface_hub import (
    CommitOperationAdd,
    CommitOperationDelete,
    HfApi,
    constants,
    get_session,
    get_token,
    hf_hub_url,
    hf_raise_for_status,
)
from huggingface_hub.errors import HfHubHTTPError, HFValidationError, RepositoryNotFoundError
from huggingface_hub.utils import build_hf_headers, validate_repo_id

from hf_gpt1_lstm.errors import InputError
from hf_gpt1_lstm.utils.files import find_free_name
from hf_gpt1_lstm.utils.hub_requests import LOGIN_ADVICE, TIMEOUT_SECONDS, HubError, guard_hub_requests
from hf_gpt1_lstm.utils.messages import format_argument

LARGE_FILE_SUFFIXES = (".safetensors", ".png")


@dataclass
class Repository:
    id: str
    repo_type: str
    is_private: bool | None = None  # None if the Hub did not tell
    commit: str | None = None
    names: set[str] = field(default_factory=set)  # of its files
    digests: dict[str, str] = field(default_factory=dict)  # of the files as the last `push` wrote them

    @property
    def url(self) -> str:
        return f"{HfApi().endpoint}/{constants.REPO_TYPES_URL_PREFIXES.get(self.repo_type, '')}{self.id}"

    def read_file(self, name: str) -> bytes:
        with TemporaryDirectory() as directory:
            options: dict[str, Any] = {"repo_type": self.repo_type, "revision": self.commit, "cache_dir": directory}
            return Path(HfApi().hf_hub_download(self.id, name, **options)).read_bytes()

    def is_replaceable(self, name: str, digest: str | None) -> bool:
        """Whether the file is absent, has `digest`, or is unchanged since an earlier push."""
        if name not in self.names:
            return True
        expected = {digest, self.digests.get(name)} - {None}
        if name.endswith(LARGE_FILE_SUFFIXES):  # its ETag is its SHA-256, which saves the download
            url = hf_hub_url(self.id, name, repo_type=self.repo_type, revision=self.commit)
            if HfApi().get_hf_file_metadata(url=url, timeout=TIMEOUT_SECONDS).etag in expected:
                return True
        return hashlib.sha256(self.read_file(name)).hexdigest() in expected

    def choose_name(self, name: str, content: bytes) -> str:
        return find_free_name(name, partial(self.is_replaceable, digest=hashlib.sha256(content).hexdigest()))

    def reject_edited_files(self, names: list[str]) -> None:
        if names:
            raise InputError(
                f"The push would replace or delete files that were edited or added in {self.id}: "
                f"{', '.join(sorted(names))}. Rename or delete them there, or choose another repository."
            )

    def commit_files(self, files: Mapping[str, Path | bytes], stale_names: set[str], message: str) -> None:
        """Upload `files` and delete `stale_names` in one commit, which `upload_folder` does not guarantee."""
        api = HfApi()
        uses_xet = find_spec("hf_xet") and not constants.HF_HUB_DISABLE_XET
        if uses_xet and any(name.endswith(LARGE_FILE_SUFFIXES) for name in files):
            self._check_xet_token()
        additions = [CommitOperationAdd(name, files[name]) for name in sorted(files)]
        operations: list[Any] = [*additions, *map(CommitOperationDelete, sorted(stale_names))]
        # With `parent_commit`, the Hub rejects the commit if a file was edited during the upload.
        api.create_commit(
            self.id, operations, commit_message=message, repo_type=self.repo_type, parent_commit=self.commit
        )
        # The client silently skips the files that the repository's .gitignore matches.
        if ".gitignore" in self.names and (skipped := files.keys() - _list_files(self.id, self.repo_type)):
            names = ", ".join(sorted(skipped))
            raise InputError(f"The .gitignore of {self.id} excluded {names}. Edit it and push again.")

    def _check_xet_token(self) -> None:
        """Xet's client makes this request too, but reports any refusal as a network error."""
        url = f"{HfApi().endpoint}/api/{self.repo_type}s/{self.id}/xet-write-token/{constants.DEFAULT_REVISION}"
        hf_raise_for_status(get_session().get(url, headers=build_hf_headers()))


@contextmanager
def open_repository(repo_id: str, repo_type: str, public: bool, private: bool = False) -> Iterator[Repository]:
    """The repository, if a push to it is intended and allowed. A new one is deleted again if the block fails.

    `public` allows a push to a public repository, and makes a new one public unless `private`.
    """
    api, private = HfApi(), private or not public
    space_sdk = "gradio" if repo_type == "space" else None
    create_repo = partial(api.create_repo, repo_id, repo_type=repo_type, private=private, space_sdk=space_sdk)
    with guard_push(repo_id):
        # A token may write to an existing repository without the permission to create one.
        new_url = _request_optional(repo_id, create_repo, lambda status_code: status_code in (401, 402, 403, 409))
        full_id, initial_names = (new_url or create_repo(exist_ok=True)).repo_id, {".gitattributes"}
        try:
            repository = find_repository(full_id, repo_type)
            # A server may describe a repository only from its first commit.
            if repository is None and (new_url or public):
                names = set() if new_url else _list_files(full_id, repo_type)
                repository = Repository(full_id, repo_type, private, names=names)
            repository = repository or Repository(full_id, repo_type)
            initial_names |= repository.names  # the Hub gives a new Space a card
            _require_writable(repository, public)
            yield repository
        except BaseException:
            with suppress(OSError, ValueError), guard_hub_requests(str, max_wait_seconds=3):
                if new_url and _list_files(full_id, repo_type) <= initial_names:
                    api.delete_repo(full_id, repo_type=repo_type)
            raise


def check_repository(repo_id: str, repo_type: str, public: bool) -> Repository | None:
    """Raise the errors of `open_repository` that can be predicted without it. Return the repository, if it exists."""
    validate_request(repo_id)
    account = _request_optional(repo_id, HfApi().whoami, lambda status_code: status_code not in (0, 401, 403)) or {}
    owner, _, name = repo_id.rpartition("/")
    owner = owner or account.get("name", "")
    if owner and (repository := find_repository(f"{owner}/{name}", repo_type)):
        _require_writable(repository, public)
        return repository
    role = account.get("auth", {}).get("accessToken", {}).get("role")
    writable_owners = {entry.get("name", "").lower() for entry in (account, *account.get("orgs", ()))}
    if role == "read" or (role == "write" and owner.lower() not in writable_owners):
        raise InputError(
            f"The Hub would refuse the push to {repo_id}: the token of {account['name']} has the role {role!r}, "
            f"and may not create a repository for {owner}."
        )
    return None


def find_repository(repo_id: str, repo_type: str) -> Repository | None:
    with guard_push(repo_id):
        try:
            info = HfApi().repo_info(repo_id, repo_type=repo_type)
        except HfHubHTTPError as error:
            # The Hub may reply 401 for a repository that does not exist.
            if error.response.status_code == 404 or isinstance(error, RepositoryNotFoundError):
                return None
            raise
    names = {file.rfilename for file in getattr(info, "siblings", None) or ()}
    return Repository(info.id, repo_type, info.private, info.sha, names)


def _list_files(repo_id: str, repo_type: str) -> set[str]:
    return set(HfApi().list_repo_files(repo_id, repo_type=repo_type))


def _request_optional[Result](
    repo_id: str, request: Callable[[], Result], is_ignored: Callable[[int], bool]
) -> Result | None:
    """None if the request fails with a status code that `is_ignored`. That code is 0 if there is no reply."""
    try:
        with guard_push(repo_id):
            return request()
    except HubError as error:
        if not is_ignored(error.status_code):
            raise
        return None


def _require_writable(repository: Repository, public: bool) -> None:
    check_access = partial(HfApi().auth_check, repository.id, repo_type=repository.repo_type, write=True)
    _request_optional(repository.id, check_access, lambda status_code: status_code not in (401, 403))
    if not repository.is_private and not public:
        raise InputError(
            f"{repository.id} exists and {'may be' if repository.is_private is None else 'is'} public, where anyone "
            f"could download its files. Add {format_argument('public', True)} to push there, or choose another name."
        )


def validate_request(repo_id: str) -> None:
    try:
        validate_repo_id(repo_id)
    except HFValidationError as error:
        raise InputError(
            f"{repo_id!r} is not a repository id. Write it as owner/name, in letters, digits, '-', '_' and '.'."
        ) from error
    if get_token() is None:
        raise InputError("Pushing needs a Hugging Face token that may write. Run `hf auth login`, or set HF_TOKEN.")


@contextmanager
def guard_push(repo_id: str) -> Iterator[None]:
    """Convert the client's errors to `InputError`, with a remedy."""
    try:
        with guard_hub_requests(partial(_describe_error, repo_id)):
            yield
    except InputError:
        raise
    except (OSError, ValueError, RuntimeError) as error:  # a reply that is not JSON, or a failed Xet transfer
        reason = " ".join(str(error).split()) or type(error).__name__
        raise InputError(f"The push to {repo_id} did not finish ({reason}). It is atomic, so push again.") from error


def _describe_error(repo_id: str, error: HubError) -> str:
    if error.is_transient or error.status_code in (409, 412):  # the last two: another commit came first
        return f"The push to {repo_id} did not finish ({str(error).removesuffix('.')}). It is atomic, so push again."
    advice = "Correct that first."
    if error.status_code in (401, 403, 404):
        advice = f"Check the owner's name. For a token that may write there, {LOGIN_ADVICE}."
    return f"The push to {repo_id} was refused. {error} {advice}"
