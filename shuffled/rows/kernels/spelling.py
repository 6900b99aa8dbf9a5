"""The numbers and the times that a text may spell."""

import cython
from cython.cimports.libc.stdint import int64_t, uint64_t

from shuffled.rows.kernels.codes import (
    CLOCK,
    CODE,
    DATE,
    FAR,
    FLOAT,
    FRACTION,
    HUGE,
    INEXACT,
    INTEGER,
    NAN,
    NANOSECONDS,
    NEGATIVE,
    PLUS,
    PRECISE,
    UNSIGNED,
    UNZONED,
    WITH_TIME,
    ZONED,
)
from shuffled.rows.kernels.scanning import (
    after_digits,
    after_letters,
    after_many_digits,
    digits_value,
    is_among,
    peek,
)


@cython.cfunc
@cython.inline
@cython.nogil
@cython.exceptval(check=False)
def number_kinds(
    at: cython.p_uchar, end: cython.p_uchar, limit: cython.p_uchar, mark: cython.uchar
) -> uint64_t:
    """Say which kind of number a text spells with this decimal mark, or return 0.

    The other one of point and comma may stand between groups of three digits. A float that
    would become infinite or zero is a code.
    """
    sign = peek(at, end)
    first: cython.p_uchar = at + (sign in b"+-")
    at = after_many_digits(first, end, limit)
    digits: uint64_t = at - first
    is_code: cython.bint = digits > 1 and first[0] == ord("0")
    is_grouped: cython.bint = False
    if at < end and at[0] != mark and 1 <= digits <= 3 and first[0] != ord("0"):
        while peek(at, end) == ord(".") + ord(",") - mark and after_digits(at + 1, end) - at == 4:
            at, digits, is_grouped = at + 4, digits + 3, True
    if at == end and digits:
        kinds = _integer_kinds(first, end, digits, sign == ord("-"))
        if sign == ord("+"):
            kinds |= PLUS if digits < 7 else CODE
        return kinds | CODE if is_code else kinds
    whole_digits = digits
    if peek(at, end) == mark:
        stop = after_many_digits(at + 1, end, limit)
        if stop == at + 1 and (is_grouped or mark == ord(",")):  # That mark is punctuation.
            return 0
        at, digits = stop, digits + (stop - at - 1)
    if not digits:
        if is_among(first, end, b"inf Inf Infinity "):
            return FLOAT
        return NAN if is_among(first, end, b"nan NaN ") else 0
    power: int64_t = 0
    if at < end:
        if is_grouped or at[0] not in b"eE":
            return 0
        exponent: cython.p_uchar = at + 1 + (peek(at + 1, end) in b"+-")
        if exponent == end or after_digits(exponent, end) != end:
            return 0
        if end - exponent > 3:
            return FLOAT | CODE
        power = digits_value(exponent, end)
        power = -power if at[1] == ord("-") else power
    if digits > 200 or not -100 < power < 100:
        is_code = is_code or not _fits_float(first, at, power + whole_digits - 1)
    kinds = FLOAT | CODE if is_code else FLOAT
    if digits > 17 and at == end and _count_significant(first, end) > 17:
        kinds |= PRECISE | INEXACT if whole_digits > 16 else PRECISE
    return kinds


@cython.cfunc
@cython.inline
@cython.nogil
@cython.exceptval(check=False)
def _count_significant(at: cython.p_uchar, end: cython.p_uchar) -> uint64_t:
    """Count the digits of a number, but for the zeros at its two ends."""
    count: uint64_t = 0
    while at < end and at[0] <= ord("0"):
        at += 1
    while at < end and end[-1] <= ord("0"):
        end -= 1
    for i in range(end - at):
        count += at[i] >= ord("0")
    return count


@cython.cfunc
@cython.nogil
@cython.exceptval(check=False)
def _fits_float(at: cython.p_uchar, end: cython.p_uchar, power: int64_t) -> cython.bint:
    """Tell whether a float's range holds these digits, if the first has that power of ten."""
    leading: int64_t = 0  # This gets the first 17 digits that count.
    count: cython.int = 0
    while count < 17 and (leading or at < end):
        digit: cython.int = at[0] - ord("0") if at < end else 0
        at += at < end
        if digit > 0 or (digit == 0 and leading):
            leading, count = 10 * leading + digit, count + 1
        elif digit == 0:
            power -= 1
    if power == 308:
        return leading <= cython.cast(int64_t, 17_976_931_348_623_157)
    if power == -324:
        return leading >= cython.cast(int64_t, 24_703_282_292_062_328) or not leading
    return -324 < power < 308 or (power < 0 and not leading)


@cython.cfunc
@cython.inline
@cython.nogil
@cython.exceptval(check=False)
def _integer_kinds(
    at: cython.p_uchar, end: cython.p_uchar, digits: uint64_t, is_negative: cython.bint
) -> uint64_t:
    kinds: uint64_t = INTEGER | NEGATIVE if is_negative else INTEGER
    if digits < 16:
        return kinds
    while digits > 1 and at[0] == ord("0"):
        at, digits = at + 1, digits - 1
    value = digits_value(at, end)
    # A number of 20 digits that begins with 1 has wrapped around if it comes out below 2**63.
    if digits > 20 or (digits == 20 and (at[0] > ord("1") or not value >> 63)):
        return kinds | INEXACT | HUGE
    if (value - is_negative) >> 63 and value:
        return kinds | INEXACT | (HUGE if is_negative else UNSIGNED)
    return kinds | INEXACT if value > cython.cast(uint64_t, 1) << 53 else kinds


@cython.cfunc
@cython.nogil
@cython.exceptval(check=False)
def _month_of(at: cython.p_uchar, end: cython.p_uchar) -> int64_t:
    """Return the number of the month that is so named in English, in full or for short, or 0."""
    names: cython.p_const_char = (
        b"january   february  march     april     may       june      july      august    "
        b"september october   november  december  "
    )
    length: int64_t = end - at
    month: int64_t
    for month in range(12):
        same: int64_t = 0
        while same < min(length, 9) and at[same] | 32 == names[10 * month + same]:
            same += 1
        is_short: cython.bint = length == 3 or (length == 4 and month == 8)
        if same == length and (is_short or names[10 * month + same] == ord(" ")):
            return month + 1
    return 0


@cython.cfunc
@cython.nogil
@cython.exceptval(check=False)
def time_kinds(
    at: cython.p_uchar, end: cython.p_uchar, is_day_first: cython.bint, time: cython.p_longlong
) -> uint64_t:
    """Say which kind of time a text spells, or return 0.

    `time` gets its seconds and nanoseconds, since 1970 or since midnight. A year has four digits.
    """
    time[0] = time[1] = 0
    if end - at > 4 and (at[1] == ord(":") or at[2] == ord(":")):  # 3:45 may be a duration.
        clock = _with_clock(at, end, 0, time, True)
        return CLOCK | clock & (FRACTION | NANOSECONDS) if clock & UNZONED else 0
    values = cython.declare(int64_t[3])
    sizes = cython.declare(int64_t[3])  # A month's name has the size 0.
    gaps = cython.declare(cython.uchar[3])
    for i in range(3):
        stop, values[i] = at, 0
        while stop < end and stop - at < 5 and ord("0") <= stop[0] <= ord("9"):
            values[i], stop = values[i] * 10 + (stop[0] - ord("0")), stop + 1
        sizes[i] = stop - at
        if stop == at:
            stop = after_letters(at, end)
            values[i] = _month_of(at, stop)
        at, gaps[i] = stop, peek(stop, end)
        if i < 2:
            if gaps[i] not in b"-/., ":
                return 0
            at += 1 + (gaps[i] in b".," and peek(at + 1, end) == ord(" "))
    is_named: cython.bint = sizes[0] == 0 or sizes[1] == 0
    if not is_named and (gaps[0] != gaps[1] or gaps[0] in b", "):
        return 0
    year: cython.int = 0 if sizes[0] == 4 else 2
    month: cython.int = 1 if year == 0 or sizes[1] == 0 or (is_day_first and not is_named) else 0
    day: cython.int = 3 - year - month
    if sizes[year] != 4 or sizes[month] > 2 or not 1 <= sizes[day] <= 2:
        return 0
    if year == 0 and gaps[0] == ord(".") and sizes[1] + sizes[2] < 4:  # Versions look like that.
        return 0
    if not (values[year] and 1 <= values[month] <= 12 and values[day]):
        return 0
    days = _days_before(values[year], values[month]) + values[day] - 1
    if values[day] > 28 and days >= _days_before(values[year], values[month] + 1):
        return 0
    time[0] = days * 86400
    kinds: uint64_t = DATE if 1678 <= values[year] <= 2261 else DATE | FAR
    return kinds | UNZONED if at == end else _with_time(at, end, kinds, time)


@cython.cfunc
@cython.inline
@cython.nogil
@cython.exceptval(check=False)
def _days_before(year: int64_t, month: int64_t) -> int64_t:
    """Count the days from 1970 to the start of a month. This counts years from March."""
    year, month = year - (month < 3), (month + 9) % 12
    return 365 * year + year // 4 - year // 100 + year // 400 + (153 * month + 2) // 5 - 719468


@cython.cfunc
@cython.inline
@cython.nogil
@cython.exceptval(check=False)
def _after_clock(
    at: cython.p_uchar, end: cython.p_uchar, time: cython.p_longlong
) -> cython.p_uchar:
    """Add H:MM or H:MM:SS to a time, or return NULL."""
    stop = after_digits(at, end)
    if not 1 <= stop - at <= 2 or digits_value(at, stop) > 23 or peek(stop, end) != ord(":"):
        return cython.NULL
    time[0] += 3600 * digits_value(at, stop)
    unit: int64_t = 60
    while unit and peek(stop, end) == ord(":"):
        if end - stop < 3 or stop[1] not in b"012345" or stop[2] not in b"0123456789":
            return cython.NULL
        time[0] += unit * (10 * (stop[1] - ord("0")) + stop[2] - ord("0"))
        stop += 3
        unit //= 60
    return stop


@cython.cfunc
@cython.inline
@cython.nogil
@cython.exceptval(check=False)
def _with_time(
    at: cython.p_uchar, end: cython.p_uchar, kinds: uint64_t, time: cython.p_longlong
) -> uint64_t:
    """Add what follows a date to it."""
    at += at[0] == ord(",")
    if peek(at, end) not in b"T ":
        return 0
    return _with_clock(at + 1, end, kinds, time, at[0] == ord(" "))


@cython.cfunc
@cython.nogil
@cython.exceptval(check=False)
def _with_clock(
    start: cython.p_uchar,
    end: cython.p_uchar,
    kinds: uint64_t,
    time: cython.p_longlong,
    may_be_span: cython.bint,
) -> uint64_t:
    """Add a time of day, perhaps with AM or PM and with a zone."""
    midnight = time[0]
    at: cython.p_uchar = _after_clock(start, end, time)
    if not at:
        return 0
    has_seconds: cython.bint = at - start > 5
    if has_seconds and peek(at, end) in b".,":
        stop = after_digits(at + 1, end)
        if not 2 <= stop - at <= 10:
            return 0
        time[1] = digits_value(at, stop)
        for _ in range(10 - (stop - at)):
            time[1] *= 10
        at, kinds = stop, kinds | FRACTION | (NANOSECONDS if time[1] % 1000 else 0)
    at += peek(at, end) == ord(" ")
    if end - at >= 2 and at[0] in b"APap" and at[1] in b"Mm":
        hour = (time[0] - midnight) // 3600
        if not 1 <= hour <= 12:
            return 0
        time[0] += 43200 * ((at[0] in b"Pp") - (hour == 12))
        at += 2 + (peek(at + 2, end) == ord(" "))
    if at == end:
        return kinds | WITH_TIME | UNZONED
    if at[0] in b"+-" and after_digits(at + 1, end) - at in (3, 5):
        minutes: cython.p_uchar = at + 3 + (peek(at + 3, end) == ord(":"))
        if after_digits(minutes, end) != end or not (at + 3 == end or end - minutes == 2):
            return 0
        if digits_value(at, at + 3) > 23 or digits_value(minutes, end) > 59:
            return 0
        if at[0] == ord("-") and may_be_span and not has_seconds and end - at != 5:
            return 0  # This is a span, such as 09:00-10:00.
        offset: int64_t = 3600 * digits_value(at, at + 3) + 60 * digits_value(minutes, end)
        time[0] += offset if at[0] == ord("-") else -offset
    elif not is_among(at, end, b"Z UTC GMT "):
        return 0
    return kinds | WITH_TIME | ZONED
