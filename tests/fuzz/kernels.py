"""A target that damages the arguments of sound calls of the kernels, as a hostile peer could.

A kernel may refuse such a call, but must stay inside its arrays. Guard bytes show a stray write at
once. To catch every stray read as well, run the target under AddressSanitizer.
"""

import json
import random
import struct
import tempfile
from pathlib import Path

import numpy as np

from shuffled.rows.kernels import codes, load_builds

BUILDS = load_builds()
GUARD_BYTES = 512

# A damage is the number of an argument, a way to damage it, the number of an item, and a value.
DAMAGE = struct.Struct("<BBHq")

_NUMBERS = [
    "0",
    "-7",
    "+1",
    "02134",
    "1,234",
    "1.234,5",
    "2.5e-3",
    "9e308",
    "nan",
    "NA",
    " 12 ",
    "",
]
_NUMBERS += [str(2**53 + 1), str(2**63), str(-(2**64))]
_TIMES = ["2024-02-29", "1/2/2020 3:04 PM", "5 Sept 1999", "2020-01-01T10:00:00.25+01:30", "10:30"]
_WORDS = ["true", "a", 'say "a, b"\r\n', "é😀\\", "many words " * 7]


def _offsets(lengths):
    return np.cumsum([0, *lengths], dtype=np.int64)


class SoundCalls:
    """Each public method makes seeded arguments for the kernel of its name.

    The golden values depend on them, so they use Python's generator, whose values do not change.
    """

    def __init__(self, seed, folder):
        self._random = random.Random(seed)
        self._folder = folder
        self._scatters = seed >= 60  # The golden values come from lower seeds.
        self._count = self._random.choice([0, 1, 2, 7, 30, 100, 700])

    def _bytes(self, size):
        return np.frombuffer(self._random.randbytes(int(size)), np.uint8).copy()

    def _words(self, count):
        return self._bytes(8 * count).view(np.uint64)

    def _below(self, limit, dtype=np.int64):
        return np.array([self._random.randrange(limit) for _ in range(self._count)], dtype)

    def _ids(self):
        return self._below(5, self._random.choice([np.uint8, np.uint16, np.uint32]))

    def _strings(self, count):
        """Make strings that share long beginnings, and of which none begins with another."""
        stems = [b"", b"a", b"\xff", b"abcdefgh"]
        return [b"".join(self._random.choices(stems, k=4)) + b"\0" for _ in range(count)]

    def _joined(self, strings):
        return np.frombuffer(b"".join(strings), np.uint8).copy(), _offsets(map(len, strings))

    def _json(self, depth=0):
        kind, size = self._random.randrange(5 - depth), self._random.randrange(4)
        if kind == 2:
            return [self._json(depth + 1) for _ in range(size)]
        if kind > 2:
            return {key: self._json(depth + 1) for key in _WORDS[kind - 3 :][:size]}
        return self._random.choice([None, True, -1, 2.5, 2**63, *_WORDS])

    def _json_values(self, ending=""):
        """Return the bytes of some JSON values, and their offsets."""
        texts = (json.dumps(self._json(), ensure_ascii=n % 2) for n in range(self._count // 4))
        return self._joined([(text + ending).encode() for text in texts])

    def _quoted(self, text):
        is_plain = self._random.randrange(4) and not set(text) & set('",\r\n')
        return text if is_plain else '"' + text.replace('"', '""') + '"'

    def _records(self, endings):
        cells = (self._random.choices(_WORDS, k=3) for _ in range(self._count // 4))
        lines = (",".join(map(self._quoted, row)) + self._random.choice(endings) for row in cells)
        return self._joined([line.encode() for line in lines])[0]

    def _column(self, texts):
        """Return the arguments that describe some cells of JSON, or of CSV with these texts."""
        style = self._random.choice([codes.PLAIN, codes.QUOTED, codes.JSON])
        cells = self._random.choices(texts, k=self._count // 4)
        cells = map(self._quoted, cells) if style == codes.QUOTED else cells
        data, offsets = self._joined([cell.encode() for cell in cells])
        if style == codes.JSON:
            data, offsets = self._json_values()
        return [data, offsets[:-1].copy(), offsets[1:].copy(), style]

    def _scatter(self, size_bytes):
        """Return the arrays of a scatter that stands for at least so many bytes, or none."""
        if not self._scatters:
            return []
        widths, rows = [8, 0, self._random.choice([300, 1017])], size_bytes // 300 + 1
        places = np.array(self._random.sample(range(rows), rows), np.int64)
        lanes = [self._bytes(rows * width).reshape(rows, width) for width in widths]
        return [places, _offsets(widths)[:-1], np.full(3, sum(widths), np.int64), *lanes]

    def mix(self):
        return [self._words(self._count)]

    def hash_words(self):
        return [self._ids(), self._words(self._count), 200]

    def hash_strings(self):
        offsets = _offsets(self._below(40))
        return [self._words(self._count), self._bytes(offsets[-1]), offsets]

    def add_up(self):
        lengths = self._below(1 << 32, self._random.choice([np.uint32, np.int64]))
        return [self._words(self._count + 1), lengths]

    def rank(self):
        return [self._words(self._count), self._words(6), self._ids()]

    def take(self):
        shape = self._count, self._random.choice([0, 1, 2, 3, 4, 8, 100])
        target, source = (self._bytes(shape[0] * shape[1]).reshape(shape) for _ in range(2))
        return [target, source, self._below(self._count)]

    scatter = take

    def copy_ranges(self):
        lengths, source = self._below(100), self._bytes(300)
        offsets = _offsets(lengths)
        return [self._bytes(offsets[-1]), offsets[:-1], source, self._below(200), lengths]

    def join_lists(self):
        lists = [self._below(1 << 40)[:length].tolist() for length in self._below(5)]
        return [self._words(sum(map(len, lists))), lists]

    def spread(self):
        lengths, width = self._below(20), self._random.choice([4, 8])
        offsets, source = _offsets(lengths + self._below(3)), self._bytes(60 * width)
        arrays = self._words(offsets[-1]), offsets[:-1], source.view(f"i{width}")
        return [*arrays, self._below(40), lengths, -100]

    def best_fit(self):
        sizes = np.sort(self._below(30))[::-1] + 1
        to, used, links = (self._words(self._count) for _ in range(3))
        return [to, sizes, 40, used, links, self._words(30)]

    def take_fields(self):
        widths = self._random.choices([0, 1, 2, 3, 4, 8, 100], k=self._random.randrange(1, 5))
        source, *targets = (
            self._bytes(self._count * width).reshape(self._count, width)
            for width in (sum(widths), *widths)
        )
        return [source, self._below(self._count), *targets]

    def _shard_records(self):
        """Return records of a number, a mask in one run of two, and a text, and their plan."""
        runs, lengths = self._below(2), self._below(40)
        rows = [
            self._random.randbytes(8 + run) + struct.pack("<I", size) + self._random.randbytes(size)
            for run, size in zip(runs.tolist(), lengths.tolist(), strict=True)
        ]
        records, offsets = self._joined(rows)
        positions = np.concatenate([np.arange(self._count + 1), _offsets(lengths)])
        levels, widths = np.array([0, 0, 0, 1]), np.array([8, 0, 4, 1, 8, 1, 4, 1])
        return records, offsets[:-1], positions, levels, widths, runs

    def measure_records(self):
        records, starts, positions, *plan = self._shard_records()
        positions[self._count + 1 :] = 0
        return [positions, records, starts, *plan, np.array([0, 0, 1, 0])]

    def copy_records(self):
        _, _, positions, *_ = arguments = self._shard_records()
        shapes = [(self._count, 8), (self._count, 1), (self._count, 4), (positions[-1], 1)]
        lanes = [self._bytes(rows * width).reshape(rows, width) for rows, width in shapes]
        return [*arguments, self._random.randrange(2), *lanes]

    def feistel(self):
        base = self._random.choice([1, 2, 300, 1 << 31])
        return [self._below(base * base), self._words(8), base]

    def deal(self):
        offsets, width = _offsets(self._below(100)), self._random.randrange(4)
        target, source = self._bytes(offsets[-1] * width), self._bytes(offsets[-1] * width)
        return [target, self._words(6), self._words(6), source, offsets, self._ids(), width]

    def draw(self):
        return [self._words(self._count), self._words(2), self._random.getrandbits(62)]

    def permute(self):
        return [self._words(self._count), self._words(self._count), self._words(3)]

    def sort_strings(self):
        order, scratch = self._words(self._count), self._words(self._count)
        return [order, scratch, *self._joined(self._strings(self._count))]

    def mark_repeats(self):
        strings = self._joined(self._strings(self._count))
        return [self._bytes(self._count), self._below(self._count), *strings]

    def bisect_strings(self):
        strings, bounds = self._strings(self._count), sorted(self._strings(20))
        return [self._ids(), *self._joined(strings), *self._joined(bounds), 5]

    def tidy_lines(self):
        parts = [b"a", b"\n", b"\r", b" ", b"\xef\xbb\xbf", b"some words"]
        data, _ = self._joined(self._random.choices(parts, k=self._count))
        return [data, self._words(len(data) // 2 + 1)]

    def tidy_records(self):
        data, (header, _) = self._records(["\n", "\r", "\r\n", "\n,\n"]), self._joined([b"a,a,a"])
        return [data, self._words(4 + len(data) // 2), header, 3, ord(","), True]

    def find_cells(self):
        return [self._words(self._count // 4 * 4), self._records("\n"), 3, ord(","), True]

    def check_json(self):
        data, offsets = self._json_values("\n")
        stack = self._words(self._random.choice([5, 20, 100]))
        return [self._words(len(offsets) - 1), data, np.diff(offsets), stack]

    def find_members(self):
        data, offsets = self._json_values()
        found = self._words(len(offsets) - 1), self._words(len(data))
        return [*found, data, offsets[:-1].copy(), offsets[1:].copy(), self._random.choice(b"{[")]

    def classify_cells(self):
        return [self._words(2), *self._column(self._random.sample(_NUMBERS + _TIMES + _WORDS, 2))]

    def copy_texts(self):
        column = self._column(_WORDS)
        return [self._bytes(len(column[0])), self._words(len(column[1]) + 1), *column]

    def copy_numbers(self):
        column = self._column(_NUMBERS)
        room = self._bytes(len(column[0])), self._words(len(column[1]) + 1)
        return [*room, *column, self._random.randrange(2)]

    def read_ticks(self):
        per_second = self._random.choice([0, 0, 1, 10**9])
        column = self._column(_TIMES if per_second else _NUMBERS)
        room = self._words(len(column[1])), self._bytes(len(column[1]))
        return [*room, *column, self._random.randrange(2), per_second]

    def make_patch(self):
        old = self._bytes(20 * self._count)
        new = old ^ (self._bytes(len(old)) < self._random.choice([0, 1, 20, 255]))
        return [self._words(2), self._bytes(len(old) // 2), new, old]

    def apply_patch(self):
        size, position = 510 * self._count, self._random.randrange(2000)
        sums, patch = (
            self._words((position % 512 + size + 511) // 512),
            self._bytes(3 * self._count),
        )
        return [self._words(2), self._bytes(size), sums, self._bytes(size), patch | 1, position]

    def sum_pages(self):
        size, position = 11 * self._count, self._random.randrange(2000)
        copy = self._bytes(self._random.choice([0, size]))
        sums = self._words((position % 512 + size + 511) // 512)
        return [self._words(2), self._bytes(size), sums, copy, position]

    def sum_ranges(self):
        at, lengths = self._below(1500), self._below(1500)
        summed = [self._words(2), self._bytes(3000), at, self._below(1 << 40), lengths]
        target = self._bytes(self._random.choice([0, 3000]))
        return [*summed, target, self._below(1500), *self._scatter(3000)]

    def read_stored(self):
        """Read a copy that has two segments in memory, and perhaps a third in a file."""
        segments = [[7, 0, 1001, 1600], [7, 1001, 1500, 0]]
        folder, target_share = b"", self._random.randrange(2)
        if self._random.randrange(2):
            segments.append([7, 2501, 700, ~3])
            (self._folder / "3").write_bytes(self._bytes(728))
            folder, target_share = bytes(self._folder), 1
        half = sum(segment[2] for segment in segments) // 2
        positions, lengths = self._below(half), self._below(half)
        offsets, table = _offsets(lengths), np.array(segments, np.int64).view(np.uint8)
        target, copies = self._bytes(offsets[-1] * target_share), np.full(self._count, 7, np.int64)
        stored = self._bytes(2624), folder, table
        scatter = [] if folder else self._scatter(offsets[-1])
        wanted = copies, positions, lengths
        return [self._words(2), target, offsets[:-1], *stored, *wanted, True, *scatter]


NAMES = sorted(name for name in vars(SoundCalls) if not name.startswith("_"))


def _damage(arguments, number, way, item, value):
    number %= len(arguments)
    argument = arguments[number]
    if isinstance(argument, int):
        arguments[number] = value % 2**64
    elif isinstance(argument, np.ndarray) and argument.size:
        if way % 8 == 0:
            arguments[number] = argument[: -1 - item % 2]
            return
        # The rows of a table of segments consist of words.
        is_table = argument.ndim == 2 and argument.shape[1] == 32
        items = (argument.view(np.int64) if is_table else argument).reshape(-1)
        item %= len(items)
        value += int(items[item]) if way % 2 else 0
        items[item] = np.array(value % 2**64, np.uint64).astype(items.dtype)


def _run(kernel, arguments, guard_bytes, filler):
    """Call the kernel on copies between guard bytes, and return its error and all the arrays."""
    copies, memories = list(arguments), []
    for number, argument in enumerate(arguments):
        if isinstance(argument, np.ndarray):
            memory = np.full(argument.nbytes + 2 * guard_bytes, filler, np.uint8)
            inside = memory[guard_bytes:][: argument.nbytes]
            copies[number] = inside.view(argument.dtype).reshape(argument.shape)
            copies[number][...] = argument
            memories.append((memory, inside))
    try:
        kernel(*copies)
        error = None
    except (IndexError, OSError, OverflowError, TypeError) as refusal:
        error = repr(refusal)
    guard = bytes([filler]) * guard_bytes
    for memory, inside in memories:
        assert memory.tobytes() == guard + inside.tobytes() + guard
    return error, [inside.tobytes() for _, inside in memories]


def damaged_call(data):
    """Take two bytes for a kernel and a seed and the rest for damages, and return the error."""
    data = data.ljust(2)
    name = NAMES[data[0] % len(NAMES)]
    with tempfile.TemporaryDirectory() as folder:
        arguments = getattr(SoundCalls(data[1], Path(folder)), name)()
        for damage in DAMAGE.iter_unpack(data[2:][: len(data[2:]) // DAMAGE.size * DAMAGE.size]):
            _damage(arguments, *damage)
        # The outcome must not depend on the build, or on what lies beside the arrays. Without
        # guard bytes, a sanitizer sees where each array ends.
        first, *others = (
            _run(getattr(build, name), arguments, guard_bytes, filler)
            for build in BUILDS
            for guard_bytes, filler in ((GUARD_BYTES, 0x00), (GUARD_BYTES, 0xA5), (0, 0))
        )
    assert all(other == first for other in others)
    return first[0]


TARGETS = {
    "kernels": (
        damaged_call,
        [bytes([number, 0]) + DAMAGE.pack(0, 1, 0, 0) * 2 for number in range(len(NAMES))],
    )
}
