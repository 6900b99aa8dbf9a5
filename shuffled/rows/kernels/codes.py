"""The numbers by which the kernels for CSV and JSON talk with Python.

This file is plain Python, and `setup.py` makes constants of C from it.
"""

# These say how cells are written.
PLAIN = 0
QUOTED = 1  # A cell may stand between quotes, in which a quote is doubled.
JSON = 2

# These say why `tidy_records` has stopped before a record.
STRAY_QUOTE = 1
OTHER_WIDTH = 2
HEADER_AGAIN = 3

# Each of these bits stands for a kind of value. A null has none.
BOOLEAN = 1 << 0
INTEGER = 1 << 1
FLOAT = 1 << 2
NAN = 1 << 3
DATE = 1 << 4
CLOCK = 1 << 5  # This is a time of day.
TEXT = 1 << 6
LIST = 1 << 7
OBJECT = 1 << 8
NA = 1 << 9  # This word stands for a missing value, unless its column is text.

# These say more about a number.
NEGATIVE = 1 << 10
INEXACT = 1 << 11  # A float would round this integer.
UNSIGNED = 1 << 12  # This integer needs all 64 bits.
HUGE = 1 << 13  # This integer needs more.
CODE = 1 << 14  # It is spelled as codes are, such as 02134 or +4930123456.

PLUS = 1 << 23  # This short integer has a plus, as both a change and a country's code may.
PRECISE = 1 << 24  # This fraction has more digits than a float tells apart.

# These say more about a date, or a time of day.
WITH_TIME = 1 << 15
ZONED = 1 << 16
UNZONED = 1 << 17
FRACTION = 1 << 18
NANOSECONDS = 1 << 19
FAR = 1 << 20  # Nanoseconds in 64 bits do not reach this year.

SURROGATE = 1 << 21  # This text has half of a UTF-16 pair, which UTF-8 cannot hold.
DIFFERS = 1 << 22  # Both readings fit, and they give different values.
