"""`examples/train_images.py` under torchrun, on shards that are sorted by label."""

from tests.engines.support import need

need("torch", "torch", "PIL")

import io
import re
import subprocess
import tarfile

import numpy as np
import pytest
from PIL import Image

from tests.examples.support import torchrun

pytestmark = pytest.mark.timeout(300)


def write_shard(path, label, corrupt):
    rng = np.random.default_rng(label)
    with tarfile.open(path, "w") as shard:
        for key in (f"{label}-{number}" for number in range(64)):
            pixels = rng.integers(0, 128, (40, 48, 3), np.uint8)
            pixels[..., label] += 127
            Image.fromarray(pixels).save(jpeg := io.BytesIO(), "JPEG")
            image = jpeg.getvalue()[: 700 if key == corrupt else None]
            for suffix, data in {"jpg": image, "cls": b"%d" % label}.items():
                (member := tarfile.TarInfo(f"{key}.{suffix}")).size = len(data)
                shard.addfile(member, io.BytesIO(data))


def test_a_corrupt_image_is_named_and_skipped_in_each_epoch_and_the_model_learns(tmp_path):
    for label in range(3):
        write_shard(tmp_path / f"{label}.tar", label, corrupt="1-17")
    job = torchrun(2, "examples/train_images.py", tmp_path, "--classes", 3)
    done = subprocess.run(**job, capture_output=True)
    assert done.returncode == 0, done.stderr[-5000:]
    epochs = re.findall(r"epoch \d: 192 images, 1 skipped, accuracy (.*)", done.stdout)
    assert len(epochs) == 3
    assert float(epochs[-1]) > 0.9
    assert len(re.findall(r"skipping row 81 of .*1\.tar.*1-17\.jpg", done.stderr)) == 3
