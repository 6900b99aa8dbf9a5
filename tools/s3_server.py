"""A real S3 server, SeaweedFS, for tests and benchmarks in a network namespace of their own."""

import contextlib
import json
import secrets
import subprocess
import time
from pathlib import Path

SERVER = "127.0.0.1:8333"
KEY, SECRET = "key-for-tests", "secret-for-tests"
PATIENCE_S = 100


def variables(address=SERVER):
    """They lead S3 clients to the server, and keep them from looking for other credentials."""
    return {
        "AWS_ENDPOINT_URL": f"http://{address}",
        "AWS_ACCESS_KEY_ID": KEY,
        "AWS_SECRET_ACCESS_KEY": SECRET,
        "AWS_EC2_METADATA_DISABLED": "true",
        "AWS_CONFIG_FILE": "/dev/null",
        "AWS_SHARED_CREDENTIALS_FILE": "/dev/null",
    }


@contextlib.contextmanager
def running(folder):
    """Gives a file system on which the bucket "bucket" exists."""
    import s3fs

    keys = [{"accessKey": KEY, "secretKey": SECRET}]
    user = {"name": "tests", "credentials": keys, "actions": ["Admin", "Read", "Write", "List"]}
    (folder / "s3.json").write_text(json.dumps({"identities": [user]}))
    flags = "-ip=127.0.0.1 -dir=. -master.telemetry=false -master.volumeSizeLimitMB=256 -s3"
    flags += " -s3.config=s3.json -s3.port.iceberg=0 -volume.minFreeSpace=0 -volume.max=16"
    flags += " -s3.localSocket=s3.sock -filer.localSocket=filer.sock"
    # Its parts also meet on sockets in /tmp, which are named by port and shared by all namespaces.
    port = 10_000 + 4 * secrets.randbelow(2500)
    flags += f" -master.port={port} -volume.port={port + 1} -filer.port={port + 2}"
    flags += f" -s3.port.grpc={port + 10_003}"
    options = {"skip_instance_cache": True, "use_listings_cache": False}
    system = s3fs.S3FileSystem(key=KEY, secret=SECRET, endpoint_url=f"http://{SERVER}", **options)
    with (
        (folder / "log").open("wb") as log,
        subprocess.Popen(["weed", "server", *flags.split()], cwd=folder, stderr=log) as process,
    ):
        try:
            _wait_until_ready(system)
            yield system
        finally:
            process.kill()
            for number, part in enumerate(["master", "volume", "filer", "s3"], port + 10_000):
                Path(f"/tmp/seaweedfs-{part}-grpc-{number}.sock").unlink(missing_ok=True)


def _wait_until_ready(system):
    deadline = time.monotonic() + PATIENCE_S
    while True:
        try:
            system.makedirs("bucket", exist_ok=True)
            # A first write can succeed while the server is still adding the volumes for the next.
            system.pipe("bucket/ready", b"yes")
            return system.pipe(
                {f"bucket/ready-{n}": secrets.token_bytes(1 << 18) for n in range(8)}
            )
        except Exception:
            if time.monotonic() > deadline:
                raise
        time.sleep(0.1)
