"""Each build of the kernels for CSV and JSON, against the parsers that come with Python."""

import calendar
import csv
import datetime
import io
import itertools
import json
import math
import random
import re
import time

import numpy as np
import pyarrow as pa
import pytest

from shuffled.rows.kernels import codes as c
from shuffled.rows.kernels import load_builds
from shuffled.sources.cells import cells, inference
from shuffled.sources.cells.cells import Cells, of_texts
from shuffled.sources.formats import csv_records
from shuffled.sources.formats.csv_records import Dialect

BUILDS = {each.__name__.rpartition("._")[2]: each for each in load_builds()}


@pytest.fixture(params=BUILDS, autouse=True)
def kernels(request, monkeypatch):
    for module in (cells, csv_records):
        monkeypatch.setattr(module, "kernels", BUILDS[request.param])
    return BUILDS[request.param]


@pytest.fixture
def rng():
    return random.Random(1)


def split(data, offsets):
    return [data[a:b].tobytes().decode() for a, b in itertools.pairwise(offsets)]


def column(*texts):
    return of_texts([text.encode() for text in texts])


def typed(values):
    return split(*values.as_typed().texts())


def damaged(rng, text, signs):
    at = rng.randrange(len(text) + 1)
    return text[:at] + rng.choice(["", *signs]) + text[at + rng.randrange(2) :]


# JSON

KEYS = ["a", r"\u0061", "b", "", "é", r"\u00e9", r"\u00E9", "/", r"\/", "😀", r"\ud83d\ude00"]
KEYS += ["a key of more than one word", r"a key of more than one wor\u0064", r"\"", r"\\"]
STRING_PARTS = [*KEYS, r"\b\f\n\r\t", "\t\0", r"\ud83d", r"\uDE00", r"\ud7ff", r"\\ud800", "],}"]
STRING_PARTS += [r"\u007f\u0080\u07ff\u0800\uffff", r"\udbff\udfff", r"\u0000", "x" * 29]
EDGES = [
    sign * (edge + step)
    for edge in (0, 10**8, 10**15, 2**53, 2**63, 10**19, 2**64, 2 * 10**19, 2**64 + 2**63, 10**20)
    for step in (-1, 0, 1)
    for sign in (1, -1)
]
SCALARS = ["null", "true", "false", "NaN", "Infinity", "-Infinity", "-0", "0.5", "-1e3", "1.0E+999"]


def json_string(rng):
    return '"' + "".join(rng.choices(STRING_PARTS, k=rng.randrange(4))) + '"'


def json_text(rng, depth=3, keys=KEYS):
    def spaced(text):
        return rng.choice(["", "", " ", "\t\r"]) + text + rng.choice(["", "", "", " "])

    kind, size = rng.randrange(7 if depth else 3), rng.randrange(4)
    if kind < 3:
        return [json_string(rng), rng.choice(SCALARS), str(rng.choice(EDGES))][kind]
    items = [spaced(json_text(rng, depth - 1, keys)) for _ in range(size)]
    if kind < 5:
        return f"[{spaced(','.join(items))}]"
    members = (spaced(f'"{rng.choice(keys)}"') + ":" + item for item in items)
    return "{" + spaced(",".join(members)) + "}"


def as_lines(texts):
    lines = [text.encode() + b"\n" for text in texts]
    return np.frombuffer(b"".join(lines), np.uint8), np.array(list(map(len, lines)), np.int64)


def shapes_of(kernels, texts, stack_words=200):
    shapes, stack = np.empty(len(texts), np.uint64), np.empty(stack_words, np.uint64)
    kernels.check_json(shapes, *as_lines(texts), stack)
    return shapes.tolist()


def loads(text):
    return json.loads(text, strict=False, parse_constant=str)


def is_sound(text):
    """Tell whether Python takes a text, and its keys are distinct and fit into UTF-8."""

    def check(pairs):
        if len({key.encode() for key, _ in pairs}) < len(pairs):
            raise ValueError

    try:
        json.loads(text, strict=False, object_pairs_hook=check)
    except ValueError:
        return False
    return True


def test_json_is_sound_if_python_takes_it_and_no_key_comes_twice(kernels, rng):
    texts = [json_text(rng) for _ in range(1500)]
    texts += [damaged(rng, text, '{}[]",:\\-+.0eEu \x0c\0') for text in texts * 3]
    texts += ["", "-", "01", "1.", ".5", "1e", "1.e5", "-NaN", "+1", "nul", "[1,]", '{"a":1,}']
    for text, shape in zip(texts, shapes_of(kernels, texts), strict=True):
        assert bool(shape) == is_sound(text), text


def test_a_small_stack_never_lets_a_key_come_twice(kernels):
    keys = [rf'"\u00e9{number}{"x" * number}":[0]' for number in range(20)]
    texts = ["{" + ",".join([*keys, last]) + "}" for last in ('"é0":0', '"é1":0')]
    found = {tuple(map(bool, shapes_of(kernels, texts, words))) for words in range(100)}
    assert found == {(False, False), (False, True)}


def test_deep_values_are_left_to_python(kernels):
    texts = ["[" * depth + "]" * depth for depth in (256, 257)] + ["[" + "[]," * 300 + "0]"]
    assert list(map(bool, shapes_of(kernels, texts, 1000))) == [True, False, True]


def test_lines_of_one_shape_show_the_same_types(kernels, rng):
    texts = [json_text(rng, rng.randint(1, 2), KEYS[:3]) for _ in range(2500)]
    groups = {}
    for text, shape in zip(texts, shapes_of(kernels, texts), strict=True):
        groups.setdefault(shape, set()).add(text)
    del groups[0]
    groups = [sorted(group) for group in groups.values() if len(group) > 1]
    assert len(groups) > 50
    for group in groups:
        lines = (cells.of_lines(*as_lines([text])) for text in group)
        first, *others = (inference.scan(line, inference.Seen()) for line in lines)
        assert all(other == first for other in others), group


def test_lines_that_differ_only_in_their_values_have_one_shape(kernels):
    texts = [r'{"a": [1], "b": "x"}', r'{"\u0061":[22,3,4],"b":"\ud83d\ude00\n"} ']
    assert len(set(shapes_of(kernels, texts))) == 1


def test_members_are_those_that_python_finds(rng):
    texts = [text for _ in range(1000) if is_sound(text := json_text(rng))]
    texts = [each for text in texts for each in [text] * rng.randint(1, 2)]
    values, lines = list(map(loads, texts)), cells.of_lines(*as_lines(texts))
    (counts, items), objects = lines.arrays, lines.objects
    assert counts.tolist() == [len(v) if isinstance(v, list) else -1 for v in values]
    assert objects.counts.tolist() == [len(v) if isinstance(v, dict) else -1 for v in values]
    assert all(text == text.strip() for text in typed(items) + typed(objects.values))
    assert list(map(loads, typed(items))) == [x for v in values if isinstance(v, list) for x in v]
    dicts = [value if isinstance(value, dict) else {} for value in values]
    assert split(*objects.keys.texts()) == [key for each in dicts for key in each]
    for name in {key for each in dicts for key in each}:
        found = [loads(text) if text else ... for text in typed(objects.field(name))]
        assert found == [each.get(name, ...) for each in dicts]


def test_strings_are_unescaped_unless_they_have_half_of_a_pair(rng):
    for text in (json_string(rng) for _ in range(1500)):
        cell = cells.of_lines(*as_lines([text + "\n" + "\\" * rng.choice([0, 40])]))
        cell = Cells(cell.data, cell.starts, cell.starts + len(text.encode()), c.JSON)
        if re.search("[\ud800-\udfff]", loads(text)):
            assert cell.kinds()[0] == c.TEXT | c.SURROGATE, text
            with pytest.raises(IndexError):
                cell.texts()
        else:
            assert (cell.kinds()[0], split(*cell.texts())) == (c.TEXT, [loads(text)])


# CSV


def csv_record(rng, dialect):
    def cell():
        parts = ["", "a", "é", " ", "x" * rng.randrange(70), 'a"']
        if dialect.quotes and rng.randrange(2):
            parts = [*parts[:-1], '""', "\r", "\n", "\r\n", dialect.separator]
            return '"' + "".join(rng.choices(parts, k=rng.randrange(4))) + '"'
        return "".join(rng.choices(parts if dialect.quotes else [*parts, '"'], k=rng.randrange(3)))

    return dialect.separator.join(cell() for _ in dialect.names)


def tidy(data, dialect):
    return csv_records.tidy(np.frombuffer(data, np.uint8).copy(), dialect)


def rows_of(records, dialect):
    starts, numbers = csv_records.find_cells(records, dialect), range(len(dialect.names))
    columns = (csv_records.cells_of(records, dialect, starts, number) for number in numbers)
    return list(map(list, zip(*(split(*each.texts()) for each in columns), strict=True)))


@pytest.mark.parametrize("quotes", [True, False])
def test_records_and_cells_are_those_of_python_wherever_a_block_ends(rng, quotes):
    for _ in range(25):
        dialect = Dialect(rng.choice(",;\t"), ["name"] * rng.randint(1, 4), quotes)
        records = [csv_record(rng, dialect) for _ in range(6)]
        data = "".join(each + rng.choice(["\n", "\r", "\r\n"]) for each in records).encode() + b"\n"
        kept = "".join(each + "\n" for each in records if each.strip(" " + dialect.separator))
        quoting = csv.QUOTE_MINIMAL if quotes else csv.QUOTE_NONE
        rows = csv.reader(io.StringIO(kept, ""), delimiter=dialect.separator, quoting=quoting)
        assert rows_of(tidy(data, dialect).records, dialect) == list(rows)
        for cut in range(len(data)):
            first = tidy(data[:cut], dialect)
            rest = tidy(data[first.used_bytes :], dialect)
            assert (first.fault, rest.fault, first.used_bytes + rest.used_bytes) == (
                0,
                0,
                len(data),
            )
            assert first.records.data.tobytes() + rest.records.data.tobytes() == kept.encode()


@pytest.mark.parametrize(
    ("record", "fault"),
    [
        ('"a"b,c', c.STRAY_QUOTE),
        ('a,"b" c', c.STRAY_QUOTE),
        ("a", c.OTHER_WIDTH),
        ('a,"b",', c.OTHER_WIDTH),
        ("x,y", c.HEADER_AGAIN),
        ("\ufeffx,y", c.HEADER_AGAIN),
    ],
)
def test_records_stop_before_a_fault(record, fault):
    dialect = Dialect(",", ["x", "y"], header=b"x,y")
    for size in range(140):
        before = f'"{"," * size}"  ,1\r\n'
        found = tidy(f"{before}{record}\n1,2\n".encode(), dialect)
        assert (found.fault, found.used_bytes) == (fault, len(before))
        assert rows_of(found.records, dialect) == [["," * size, "1"]]


def test_a_search_ends_with_its_cell():
    numbers, started = of_texts([b"12345678"] * 200_000), time.thread_time()
    assert numbers.kinds() == (c.INTEGER, c.INTEGER)
    assert len(numbers.numbers(0)[0]) == len(numbers.data)
    assert time.thread_time() - started < 1


# Numbers


def kinds_of(text, reading=0):
    """Classify a cell, which must come out the same whatever lies behind it."""
    whole = column(text, "1.0," * 12)
    found = Cells(whole.data, whole.starts[:1], whole.stops[:1], c.PLAIN).kinds()
    assert found == column(text).kinds()
    return found[reading] & ~c.DIFFERS


def test_integers_keep_their_value_or_say_which_type_they_need(rng):
    for value in EDGES + [rng.randrange(-(10**n), 10**n) for n in range(1, 25) for _ in range(10)]:
        facts = {
            c.NEGATIVE: value < 0,
            c.INEXACT: abs(value) > 2**53,
            c.UNSIGNED: 2**63 <= value < 2**64,
            c.HUGE: not -(2**63) <= value < 2**64,
        }
        kinds = c.INTEGER | sum(bit for bit, holds in facts.items() if holds)
        spellings = [(f" {value}\t", 0), (f"{value:,}", 0), (f"{value:,}".replace(",", "."), 1)]
        for text, reading in spellings:
            assert kinds_of(text, reading) == kinds, text
            assert split(*column(text).numbers(reading)) == [str(value)]
            ticks, valid = column(text, "NA", "", text).ticks(0, reading)
            assert ticks.view(np.uint64).tolist() == [value % 2**64, 0, 0, value % 2**64]
            assert valid.tolist() == [True, False, False, True]
        for text in (f"{value:030}", f"+{abs(value)}" if value >= 0 else f"-0{-value}"):
            is_short = text[0] == "+" and len(text) < 8
            assert kinds_of(text) == kinds | (c.PLUS if is_short else c.CODE), text


NUMBER = re.compile(
    r"[-+]?((\d+\.?\d*|\.\d+)([eE][-+]?\d+)?|[1-9]\d{0,2}(,\d{3})+(\.\d+)?|inf|Inf(inity)?|nan|NaN)"
)


@pytest.mark.parametrize("reading", [0, 1])
def test_just_the_usual_spellings_are_numbers_and_they_have_the_values_of_python(rng, reading):
    parts = [*"0015-+..,eE_ ", "234", ",234", "9" * 33, "inf", "Infinity", "nan"]
    marks = str.maketrans(".,", ",." if reading else ".,")
    for _ in range(3000):
        text = "".join(rng.choices(parts, k=rng.randint(1, 5))).strip()
        kinds = kinds_of(text.translate(marks), reading)
        is_number = NUMBER.fullmatch(text) and not (reading and re.search(r"\.(?!\d)", text))
        assert bool(kinds & (c.INTEGER | c.FLOAT | c.NAN)) == bool(is_number), text
        if is_number and not kinds & c.CODE:
            copied = split(*column(text.translate(marks)).numbers(reading))
            value = pa.array(copied).cast(pa.float64())[0].as_py()
            assert repr(value) == repr(float(text.replace(",", ""))), text


def test_a_float_that_would_become_infinite_or_zero_is_a_code():
    digits = ["1", "9", "2.4", "2.5", "1.7976931348623157", "1.797693134862316", "0.001", "1000"]
    texts = [f"{each}e{n}" for each in digits for n in [*range(-330, -318), *range(303, 314)]]
    texts += [f"1{'0' * 308}.0", f"1{'0' * 309}.0", f"0.{'0' * 322}1", f"0.{'0' * 323}1"]
    for text in texts:
        assert kinds_of(text) == c.FLOAT | c.CODE * (float(text) in (0, math.inf)), text
    assert kinds_of("0." + "0" * 400) == kinds_of("0e-300") == c.FLOAT


@pytest.mark.parametrize(
    ("text", "differs"),
    [("1.234", True), ("1,234", True), ("1.5", False), ("1/2/2020", True), ("2/2/2020", False)],
)
def test_two_readings_say_whether_they_differ(text, differs):
    assert [bool(kinds & c.DIFFERS) for kinds in column(text).kinds()] == [differs] * 2


# Times

DATES = [
    *[(each, 0) for each in ("%Y-%m-%d", "%Y/%m/%d", "%Y.%m.%d", "%m/%d/%Y", "%m-%d-%Y")],
    *[(each, 1) for each in ("%Y-%m-%d", "%d/%m/%Y", "%d.%m.%Y", "%d. %m. %Y")],
    *itertools.product(["%d %B %Y", "%b %d, %Y", "%d-%b-%Y", "%b. %d %Y", "%Y %b %d"], [0, 1]),
]
CLOCKS = ["", " %H:%M", "T%H:%M:%S", ", %I:%M %p", " %I:%M:%S%p", " %H:%M:%S.%f", "T%H:%M%z"]
CLOCKS += ["T%H:%M:%S,%f%z", " %I:%M:%S %p %z"]
EPOCH = datetime.datetime(1970, 1, 1, tzinfo=datetime.UTC)


def test_times_have_the_values_of_strptime(rng):
    for _ in range(1500):
        (date, reading), clock = rng.choice(DATES), rng.choice(CLOCKS)
        year = rng.choice([1, 1677, 1678, 1969, 2261, 2262, 9999, rng.randint(1, 9999)])
        zone = datetime.timezone(datetime.timedelta(minutes=rng.randint(-1439, 1439)))
        moment = datetime.datetime(year, 1, 1, tzinfo=zone) + datetime.timedelta(rng.random() * 365)
        text = moment.strftime(date.replace("%Y", f"{year:04}") + clock)
        moment = datetime.datetime.strptime(text, date + clock)
        micros = (moment.replace(tzinfo=moment.tzinfo or datetime.UTC) - EPOCH) // EPOCH.resolution
        kinds = c.DATE | c.WITH_TIME * bool(clock) | c.FRACTION * ("%f" in clock)
        kinds |= (c.ZONED if moment.tzinfo else c.UNZONED) | c.FAR * (not 1678 <= year <= 2261)
        if "%b" in date.lower() and "T" not in clock:
            text = rng.choice([text, text.upper(), text.lower()])
        assert kinds_of(text, reading) == kinds, text
        assert column(text).ticks(10**6, reading)[0].tolist() == [micros], text


@pytest.mark.parametrize("year", [1, 1900, 2000, 2023, 2024, 9999])
def test_only_the_days_of_the_calendar_are_dates(year):
    days = list(itertools.product(range(14), range(33)))
    _, valid = column(*(f"{year:04}-{month:02}-{day:02}" for month, day in days)).ticks(1, 0)
    expected = [1 <= m <= 12 and 1 <= d <= calendar.monthrange(year, m)[1] for m, d in days]
    assert valid.tolist() == expected


def test_a_damaged_iso_time_is_text_or_has_the_value_of_python(rng):
    for _ in range(3000):
        zone = rng.choice(["", "Z", "+01", "-0930", "+23:59"])
        text = damaged(rng, "2024-02-29T23:59:50.125" + zone, "0123469:-+.TZ")
        if kinds_of(text) != c.TEXT and re.match(r"\d{4}-\d\d-\d\dT\d\d", text):
            moment = datetime.datetime.fromisoformat(text)
            since = moment.replace(tzinfo=moment.tzinfo or datetime.UTC) - EPOCH
            assert column(text).ticks(10**6, 0)[0].tolist() == [since // EPOCH.resolution], text


@pytest.mark.parametrize(
    ("text", "kinds", "nanoseconds"),
    [
        ("23:59", c.CLOCK, 86340 * 10**9),
        ("00:00:07", c.CLOCK, 7 * 10**9),
        ("1:30 PM", c.CLOCK, 48600 * 10**9),
        ("0:00:07.25", c.CLOCK | c.FRACTION, 7250 * 10**6),
        ("1 Sept 1970", c.DATE | c.UNZONED, 243 * 86400 * 10**9),
        ("1/1/1970 12:00 AM UTC", c.DATE | c.WITH_TIME | c.ZONED, 0),
        ("1970-01-01 0:00:00-01:00", c.DATE | c.WITH_TIME | c.ZONED, 3600 * 10**9),
        (
            "1969-12-31 23:59:59.999999999",
            c.DATE | c.WITH_TIME | c.UNZONED | c.FRACTION | c.NANOSECONDS,
            -1,
        ),
    ],
)
def test_times_that_strptime_does_not_cover(text, kinds, nanoseconds):
    assert (kinds_of(text), column(text).ticks(10**9, 0)[0].tolist()) == (kinds, [nanoseconds])


def test_what_only_resembles_a_number_or_a_time_is_text():
    texts = "- + . , e5 1e 1e+ --1 1- 0x1F 1_000 1,23,456 1,2,3 1,234, 1.2.3 10.0.0.1 5% $5 1f Nan"
    texts += (
        " infinite ١٢ 1/2 1/2/20 2020-01 2020.1.5 2020-01/02 2020-01-011 555-12-2020 0000-01-01"
    )
    texts += " 24:00 12:60 1:2:3 12:30:60 12:30:1 16:9 Ma-5-2020 Marc-5-2020 May-June-2020 -5-2020"
    times = ["T", " 10", " 24:00", " 13:00 PM", " 0:30 AM", " 10:30.5", " 10:00:00.", " 10:00 CET"]
    times += [" 10:00:00.1234567891", "T10:00+24:00", "T10:00+01:60", "T10:00+1", "T10:00+01:"]
    times += [" 09:00-10:00", " 9:00-11", " 10:00:00:00", "x10:00", " and more"]
    for text in [*texts.split(), "1 2 2020", "1 000", *("2020-01-02" + each for each in times)]:
        assert column(text).kinds() == (c.TEXT, c.TEXT), text
