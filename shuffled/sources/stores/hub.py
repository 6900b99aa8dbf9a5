"""Files of a repository on the Hugging Face Hub."""

import contextlib
from collections.abc import Mapping
from typing import Any

from huggingface_hub import HfApi, constants, hf_hub_url
from huggingface_hub.errors import HfHubHTTPError
from huggingface_hub.utils import build_hf_headers, hf_raise_for_status, http_backoff

from shuffled.sources.stores.retries import OtherVersionError
from shuffled.sources.stores.store import Entry, Store, check_version, entry_of, total_bytes


class HubStore(Store):
    """This reads exact ranges of the commit that was listed.

    A file's version is its hash and that commit. The Hub's own file system would read 5 MiB beyond
    each range, and from whatever commit is the newest.
    """

    def __init__(self, system: Any) -> None:
        super().__init__(system)
        self._commits: dict[tuple[str, str, str], str] = {}

    def can_list(self, folder: str) -> bool:
        """No folder lies above a repository."""
        return folder.count("/") > folder.startswith(("datasets/", "spaces/", "buckets/"))

    def _entry(self, path: str, details: Mapping[str, Any]) -> Entry:
        entry = entry_of(path, details)
        if not (blob := details.get("blob_id")):  # Folders and the files of buckets have none.
            return entry
        place = self.system.resolve_path(path)
        if (key := (place.repo_type, place.repo_id, place.revision)) not in self._commits:
            api = HfApi(self.system.endpoint, self.system.token)
            repo = api.repo_info(place.repo_id, repo_type=place.repo_type, revision=place.revision)
            self._commits[key] = repo.sha or place.revision
        digest = details["lfs"].sha256 if details.get("lfs") else blob
        return entry._replace(version=f"commit:{digest}@{self._commits[key]}")

    def read(self, file: Entry, start: int, stop: int) -> bytes:
        if not self.is_pinned(file):
            return bytes(self.system.cat_file(file.path, start, stop, cache_type="none"))
        digest, _, commit = file.version.removeprefix("commit:").partition("@")
        # A commit goes when the history is squashed, and the branch may have moved in mid-listing.
        try:
            with contextlib.suppress(OtherVersionError):
                return self._read_at(commit, digest, file, start, stop)
        except HfHubHTTPError as error:
            if error.response.status_code != 404:
                raise
        return self._read_at(None, digest, file, start, stop)

    def _read_at(
        self, commit: str | None, digest: str, file: Entry, start: int, stop: int
    ) -> bytes:
        place = self.system.resolve_path(file.path)
        url = hf_hub_url(
            place.repo_id,
            place.path_in_repo,
            repo_type=place.repo_type,
            revision=commit or place.revision,
            endpoint=self.system.endpoint,
        )
        headers = {"Range": f"bytes={start}-{stop - 1}", "Accept-Encoding": "identity"}
        answer = http_backoff(
            "GET",
            url,
            headers=build_hf_headers(token=self.system.token) | headers,
            timeout=constants.HF_HUB_DOWNLOAD_TIMEOUT,
            retry_on_exceptions=(),
            retry_on_status_codes=429,  # The client knows how long the Hub's rate limit lasts.
        )
        if answer.status_code == 416:
            raise OtherVersionError
        hf_raise_for_status(answer)
        # The Hub names the hash before it redirects to a server with ETags of its own.
        tags = [each.headers.get("X-Linked-ETag") for each in (*answer.history, answer)]
        tag = next(filter(None, tags), None if answer.history else answer.headers.get("ETag"))
        if tag and tag.removeprefix("W/").strip('"') != digest:
            raise OtherVersionError
        check_version(file, "", total_bytes(answer.headers.get("Content-Range")))
        return bytes(answer.content if answer.status_code == 206 else answer.content[start:stop])

    def is_pinned(self, file: Entry) -> bool:
        return file.version.startswith("commit:")
