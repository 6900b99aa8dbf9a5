"""Objects on S3, with the requests that s3fs does not make by itself."""

import contextlib
import errno
import functools
import mimetypes
from pathlib import Path
from typing import Any

from fsspec.asyn import sync

from shuffled.base.units import MIB
from shuffled.sources import workers
from shuffled.sources.stores.retries import OtherVersionError, request
from shuffled.sources.stores.store import (
    Entry,
    Store,
    check_version,
    entry_of,
    total_bytes,
    version_in,
)

UPLOAD_PART_BYTES = 16 * MIB
_MOST_PARTS = 9000  # S3 takes 10,000.
_PARTS_AT_ONCE = 4


class S3Store(Store):
    """This lists every key, checks the ETag of every read, and repeats single pages and parts."""

    is_flat = True

    def ls(self, folder: str) -> list[Entry]:
        """List a folder. s3fs would drop the slash at the end of `a/`, and so lose `a//b`."""
        bucket, key, _ = self.system.split_path(f"{folder}/-")
        where = {"Bucket": bucket, "Prefix": key[:-1], "Delimiter": "/", **self.system.req_kw}
        found: list[Entry] = []
        while True:
            page = request(
                f"s3://{folder}", lambda: self.system.call_s3("list_objects_v2", **where)
            )
            for each in page.get("CommonPrefixes", ()):
                found.append(Entry(f"{bucket}/{each['Prefix'][:-1]}", is_folder=True))
            for each in page.get("Contents", ()):
                details = each | {"type": "file", "size": each["Size"]}
                found.append(entry_of(f"{bucket}/{each['Key']}", details))
            if not page.get("IsTruncated"):
                return found
            where["ContinuationToken"] = page["NextContinuationToken"]

    def read(self, file: Entry, start: int, stop: int) -> bytes:
        bucket, key, version_id = self.system.split_path(file.path)
        where = {"Bucket": bucket, "Key": key, "Range": f"bytes={start}-{stop - 1}"}
        where |= self.system.req_kw | ({"VersionId": version_id} if version_id else {})

        async def download() -> Any:
            answer = await self.system._call_s3("get_object", **where)
            with contextlib.closing(answer["Body"]) as body:
                check_version(file, version_in(answer), total_bytes(answer.get("ContentRange")))
                return await body.read()

        try:
            data: bytes = sync(self.system.loop, download)
        except OSError as error:
            if error.errno == errno.EINVAL and "InvalidRange" in str(error.__cause__):
                raise OtherVersionError from None
            raise
        return data

    def is_pinned(self, file: Entry) -> bool:
        return bool(file.version)

    def upload(self, local: Path, path: str, url: str) -> None:
        """Upload a file. s3fs would give up all its parts for one request that fails."""
        bucket, key, _ = self.system.split_path(path)
        size_bytes = local.stat().st_size
        part_bytes = max(UPLOAD_PART_BYTES, size_bytes // _MOST_PARTS)
        kind = {"ContentType": guess} if (guess := mimetypes.guess_type(local)[0]) else {}
        where = {"Bucket": bucket, "Key": key, **self.system.req_kw}

        def call(method: str, **arguments: Any) -> Any:
            return request(url, lambda: self.system.call_s3(method, **where, **arguments))

        def send(number: int, start: int) -> dict[str, Any]:
            with local.open("rb") as file:
                file.seek(start)
                answer = call("upload_part", PartNumber=number, Body=file.read(part_bytes))
            return {"PartNumber": number, "ETag": answer["ETag"]}

        if size_bytes < 2 * part_bytes:
            call("put_object", Body=local.read_bytes(), **kind)
            return
        where["UploadId"] = call("create_multipart_upload", **kind)["UploadId"]
        try:
            starts = enumerate(range(0, size_bytes, part_bytes), 1)
            with workers.pool(_PARTS_AT_ONCE) as pool:
                tasks = [functools.partial(send, *each) for each in starts]
                parts = list(workers.results(pool, tasks, lambda *_: workers.check()))
            call("complete_multipart_upload", MultipartUpload={"Parts": parts})
        except BaseException:
            with contextlib.suppress(Exception):
                self.system.call_s3("abort_multipart_upload", **where)
            raise
