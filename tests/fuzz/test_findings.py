from pathlib import Path

import pytest

from shuffled import ShuffledError
from tests.fuzz.targets import TARGETS, attempt

FINDINGS = sorted((Path(__file__).parent / "findings").glob("*"))


@pytest.mark.parametrize("name", sorted(TARGETS.keys() - {"frame", "kernels", "lines"}))
def test_the_fuzzer_starts_from_valid_input_and_half_of_it_is_refused(name):
    target, seeds = TARGETS[name]
    for seed in seeds:
        target(seed)
        with pytest.raises(ShuffledError):
            target(seed[: len(seed) // 2])


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
@pytest.mark.parametrize("name", TARGETS)
def test_garbage_and_what_the_fuzzer_found_are_refused(name):
    found = [path.read_bytes() for path in FINDINGS if path.name.startswith(f"{name}-")]
    for data in (b"\xc1" * 64, *found):
        # Two targets catch refusals themselves, and nearly any bytes are lines or records.
        if name in ("frame", "kernels", "lines", "csv"):
            attempt(name, data)
        else:
            with pytest.raises(ShuffledError):
                TARGETS[name][0](data)
