"""Parses raw values as numbers, labels, lists and times. Bad values raise ValueError."""

import json
import math
import re
import time
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta, tzinfo
from zoneinfo import ZoneInfo

import dateutil.parser

TIME_FORMATS = (
    "epoch",
    "epoch_seconds",
    "epoch_milliseconds",
    "day_first",
    "month_first",
    "spreadsheet_days",
)
# These two formats are only inferred, never given in a job. They mark a column of real timestamps,
# in which 0 and -1 mean "missing".
EPOCH_MOMENTS = "epoch_moments"
ISO_MOMENTS = "iso_moments"
_ZERO_IS_A_TIME = (None, "epoch", "epoch_seconds", "epoch_milliseconds", "spreadsheet_days")

BLANK_WORDS = frozenset({"", "na", "n/a", "#n/a", "nan", "null", "none", "\\n"})
_TRUTH = {
    **dict.fromkeys(("true", "yes", "t", "y"), 1.0),
    **dict.fromkeys(("false", "no", "f", "n"), 0.0),
}
_GAPS = r" '\u2019\u00a0\u202f"  # spaces and apostrophes that separate thousands
_WITH_POINT = re.compile(rf"[-+]?[1-9]\d{{0,2}}(?:[,{_GAPS}]\d{{3}})+(?:\.\d*)?")
_WITH_COMMA = re.compile(
    rf"[-+]?(?:[1-9]\d{{0,2}}(?:[.{_GAPS}]\d{{3}})+(?:,\d*)?|\d*,\d+(?:[eE][-+]?\d+)?)"
)
_AMBIGUOUS_MARK = re.compile(r"[-+]?[1-9]\d{0,2}[.,]\d{3}")  # 1,234 or 1.234
_CURRENCY = re.compile(r"^([-+]?)[$£¥₹€]\s?(?=[-.\d])|(?<=\d)\s?[$£¥₹€]$")
# Groups: first number, separator, second number, third number, time of day.
_DATE = re.compile(r"(\d{1,4})([-/.])(\d{1,2})\2(\d{1,4})(?:,?[ T]+(.+))?")
# Groups: hour, minute, second, AM or PM, UTC offset.
_CLOCK = re.compile(
    r"(\d{1,2}):(\d\d)(?::(\d\d(?:[.,]\d+)?))?\s*([AaPp][Mm])?\s*(Z|UTC|GMT|[-+]\d\d:?\d\d)?"
)
# Dates without separators, by their number of digits.
_COMPACT_DATES = {
    8: ("%Y%m%d", "%y%m%d%H"),
    10: ("%Y%m%d%H",),
    12: ("%Y%m%d%H%M",),
    14: ("%Y%m%d%H%M%S",),
}
_SPREADSHEET_DAYS = re.compile(r"[3-5]\d{4}(\.\d*)?")  # 1982 to 2064, or a morning in 1970
_DURATION = re.compile(r"([0-9]{1,9}(?:\.[0-9]{1,9})?) ?([smhdw])")
_RELATIVE_TIME = re.compile(rf"now(?: ?([+-]) ?{_DURATION.pattern})?")
_UNIT_SECONDS = {"s": 1, "m": 60, "h": 3600, "d": 86400, "w": 7 * 86400}
_QUOTE = re.compile("['\"]")
_UP_TO_QUOTE = {quote: re.compile(rf"(?:[^{quote}\\]|\\.)*+") for quote in "'\""}
MAX_TIME_LENGTH = 200  # the date and time patterns take quadratic time on runs of spaces
_LAST_SECOND = 253402000000.0  # datetime ends with the year 9999


def without_currency(text: str) -> str:
    """Strip a currency symbol. A spreadsheet saves a price as shown: `$14.99` or `14,99 €`."""
    return _CURRENCY.sub(r"\1", text)


def decimal_mark(text: str) -> str | None:
    """Return the decimal mark that this number must be using, or None if it does not show one."""
    if _AMBIGUOUS_MARK.fullmatch(text) or not ("." in text or "," in text):
        return None
    if _WITH_COMMA.fullmatch(text):
        return ","
    if _WITH_POINT.fullmatch(text) or re.fullmatch(r"[-+]?\d*\.\d+", text):
        return "."
    return None


def with_decimal_point(text: str, decimal: str | None) -> str:
    """Rewrite a number with a decimal point and no thousands separators.

    If `decimal` is None, an ambiguous number such as `1,234` is left unchanged.
    """
    if not _AMBIGUOUS_MARK.fullmatch(text):
        mark = decimal_mark(text) or "."
    elif decimal is None:
        return text
    else:
        mark = decimal
    if mark == "," and _WITH_COMMA.fullmatch(text):
        return re.sub(rf"[.{_GAPS}]", "", text).replace(",", ".")
    if _WITH_POINT.fullmatch(text):
        return re.sub(rf"[,{_GAPS}]", "", text)
    return text


def parse_number(value: object) -> float:
    """Parse a number. Return NaN if the value is missing."""
    if value is None:
        return math.nan
    if not isinstance(value, str | int | float):
        raise ValueError("is not a number")
    try:
        if not (isinstance(value, str) and "_" in value):  # float() would read 1_0 as 10
            return float(value)
    except OverflowError:
        return math.inf
    except ValueError:
        pass
    text = without_currency(str(value).strip().replace("\u2212", "-"))
    if text.casefold() in BLANK_WORDS:
        return math.nan
    if text.casefold() in ("true", "false"):
        return _TRUTH[text.casefold()]
    if "," in text and _AMBIGUOUS_MARK.fullmatch(text):
        raise ValueError("may have a decimal or a thousands comma; say which in `format.decimal`")
    if "_" in text:
        raise ValueError("is not a number")
    try:
        return float(with_decimal_point(text, None))
    except ValueError:
        raise ValueError("is not a number") from None


def parse_finite(value: object) -> float:
    number = parse_number(value)
    if not abs(number) < 1e30:
        raise ValueError("is missing" if math.isnan(number) else "is too large")
    return number


def parse_weight(value: object) -> float:
    number = parse_finite(value)
    if number < 0:
        raise ValueError("is negative, so it cannot be a weight")
    return number


def parse_binary(value: object) -> float:
    if isinstance(value, str):
        word = value.strip().casefold()
        if word in _TRUTH:
            return _TRUTH[word]
    try:
        number = parse_number(value)
    except ValueError:
        number = math.inf  # refused below, with the advice that fits a label
    if math.isnan(number):
        raise ValueError("is missing, and a row needs a label")
    if number not in (0, 1, -1):
        raise ValueError(
            "is not 0/1, -1/1, true/false or yes/no; to make a label of it, "
            "give `label` a `column` and `at_least` or `in`"
        )
    return 1.0 if number == 1 else 0.0


def parse_list(value: object, separator: str) -> list[object]:
    """Return the members of a list, of a JSON array, or of text split at `separator`."""
    if isinstance(value, list):
        return value
    if not isinstance(value, str):
        return [] if value is None else [value]
    text = value.strip()
    if text[:1] == "[" and text[-1:] == "]":
        # Numbers are parsed as text, so that the ids `1e3` and `1.50` keep their spelling. pandas
        # writes lists with single quotes.
        for array in (text, text.replace("'", '"')):
            try:
                return list(json.loads(array, parse_float=str, parse_int=str, strict=False))
            except (ValueError, RecursionError):
                continue
        if text[1:2] in "'\"" or separator not in text:
            return _loose_list(text)
    return [part for part in text.split(separator) if part.strip()]


def _loose_list(text: str) -> list[object]:
    """Return the quoted members of a list that is not JSON, such as Python's or NumPy's.

    A quote that is never closed is skipped, together with the escaped quotes of the same kind that
    follow it. They would fail at the same place, and trying each would take quadratic time.
    """
    if text[1:2] not in "'\"":
        return [text]
    members: list[object] = []
    unclosed_until = {"'": 0, '"': 0}
    position = 0
    while opening := _QUOTE.search(text, position):
        quote = opening[0]
        position = opening.end()
        if opening.start() < unclosed_until[quote]:
            continue
        member = _UP_TO_QUOTE[quote].match(text, position)
        assert member is not None
        if text.startswith(quote, member.end()):
            members.append(re.sub(r"\\(.)", r"\1", member[0]))
            position = member.end() + 1
        else:
            unclosed_until[quote] = member.end()
    if not members:
        raise ValueError("starts like a list but is not one")
    return members


def is_relative_time(value: object) -> bool:
    """Return whether a filter's limit is `now`, or a time such as `now-48h` or `now+7d`."""
    return isinstance(value, str) and _RELATIVE_TIME.fullmatch(value) is not None


def parse_bound(value: float | str) -> tuple[float, bool]:
    """Return a filter's limit, and whether it is a time."""
    if relative := isinstance(value, str) and _RELATIVE_TIME.fullmatch(value):
        sign, length, unit = relative.groups()
        return time.time() + (float(sign + length) * _UNIT_SECONDS[unit] if sign else 0), True
    try:
        return parse_finite(value), False
    except ValueError:
        try:
            return _seconds(datetime.fromisoformat(str(value)), UTC), True
        except ValueError:
            raise ValueError(
                'should be a number, an ISO time, or a time such as "now-48h"'
            ) from None


def parse_duration(text: str) -> float:
    """Return the seconds in a length of time such as `90d`."""
    match = _DURATION.fullmatch(text.strip())
    if not match or not float(match[1]):
        raise ValueError('should be a length such as "30m", "24h", "7d" or "4w"')
    return float(match[1]) * _UNIT_SECONDS[match[2]]


class AmbiguousTimeError(ValueError):
    """The value can be read in two ways. Other values of its column may rule one out."""


def time_zone(name: str) -> tzinfo:
    return UTC if name == "UTC" else ZoneInfo(name)


def parse_time(value: object, form: str | None = None, zone: tzinfo = UTC) -> float:
    """Return seconds since 1970, or NaN if missing. A time without a UTC offset is in `zone`."""
    if value is None:
        return math.nan
    if isinstance(value, bool) or not isinstance(value, str | int | float):
        raise ValueError("is not a time")
    text = str(value).strip()
    if len(text) > MAX_TIME_LENGTH:
        raise ValueError(f"is not a time: it has more than {MAX_TIME_LENGTH} characters")
    if form and "%" in form:
        try:
            return _seconds(datetime.strptime(text.removesuffix(".0"), form), zone)
        except (ValueError, re.error):
            if is_zero(text):
                return math.nan
            if text.casefold() not in BLANK_WORDS and not re.match(r"\d{4}-\d\d-\d\d", text):
                raise ValueError(f"does not fit the format {form!r}") from None
    if "_" in text:  # float() would read 512345_1008 as one number
        return _text_time(text, form, zone)
    try:
        number = float(text)
    except ValueError:
        if text.casefold() in BLANK_WORDS | {"nat"}:
            return math.nan
        return _text_time(text, form, zone)
    if number in (0, -1) and form not in _ZERO_IS_A_TIME:
        return math.nan
    if form == "spreadsheet_days" and 0 <= number < 2e6:
        return _seconds(datetime(1899, 12, 30) + timedelta(seconds=round(number * 86400)), zone)
    return _epoch(number, text, form)


@dataclass(frozen=True)
class TimeReader:
    """`parse_time` with the format and the time zone of one column."""

    form: str | None = None
    zone: tzinfo = UTC

    def __call__(self, value: object) -> float:
        return parse_time(value, self.form, self.zone)


def is_zero(text: str) -> bool:
    """Return whether the text is 0 or -1, which in a time column usually mean "missing"."""
    digits = text.removesuffix(".0")
    return digits == "-1" or (bool(text) and not digits.strip("0"))


def time_form(text: str) -> str | None:
    """Return the time format that this value must have, or None if it does not prove one."""
    if len(text) > MAX_TIME_LENGTH:
        return None
    date = _DATE.fullmatch(text)
    if date:
        starts_with_year = len(date[1]) > 2
        if starts_with_year:
            return None
        if int(date[1]) > 12:
            return "day_first"
        return "month_first" if int(date[3]) > 12 else None
    if compact_forms(text) or _SPREADSHEET_DAYS.fullmatch(text):
        return None  # it could be an epoch time as well
    return "epoch" if re.fullmatch(r"-?\d+(\.\d*)?", text) else None


def compact_forms(text: str) -> list[str]:
    """Return the strptime patterns that make these digits a plausible date, such as 20240131."""
    digits = text.removesuffix(".0")
    forms = []
    for form in _COMPACT_DATES.get(len(digits), ()):
        try:
            moment = datetime.strptime(digits, form)
        except ValueError:
            continue
        if 1970 <= moment.year <= 2100 and moment.strftime(form) == digits:
            forms.append(form)
    return forms


def _epoch(number: float, text: str, form: str | None) -> float:
    if form == "epoch_milliseconds":
        number /= 1000
    elif form != "epoch_seconds":
        if form not in ("epoch", EPOCH_MOMENTS):
            _require_unambiguous_epoch(text)
        # Read as seconds, a larger number would be past the year 5000.
        while 1e11 <= abs(number) < 1e20:
            number /= 1000
    if number > _LAST_SECOND or number < -6e10:
        raise ValueError("is out of range for a time")
    return number


def _require_unambiguous_epoch(text: str) -> None:
    compact = compact_forms(text)
    if compact:
        raise AmbiguousTimeError(
            "could be an epoch time or a date without separators; give it "
            f"`format: epoch` or `format: '{compact[0]}'`"
        )
    if _SPREADSHEET_DAYS.fullmatch(text):
        raise AmbiguousTimeError(
            "could be an epoch time or a spreadsheet's count of days; give it "
            "`format: epoch` or `format: spreadsheet_days`"
        )


def _seconds(moment: datetime, zone: tzinfo) -> float:
    if not 1 < moment.year < 9999:
        raise ValueError("is out of range for a time")
    if moment.tzinfo is None:
        moment = moment.replace(tzinfo=zone)
    return moment.timestamp()


def _text_time(text: str, form: str | None, zone: tzinfo) -> float:
    try:
        return _seconds(datetime.fromisoformat(text), zone)
    except ValueError:
        pass
    date = _DATE.fullmatch(text)
    order_matters = date and len(date[1]) <= 2 and int(date[1]) != int(date[3])
    if order_matters and form not in ("day_first", "month_first"):
        form = time_form(text)
        if form is None:
            raise AmbiguousTimeError(
                "could be day-first or month-first; give it `format: day_first` or "
                "`format: month_first`, in `time: {column, format}` or in a feature of `type: time`"
            )
    try:
        return _seconds(_numeric_date(date, form) if date else _worded_date(text), zone)
    except (ValueError, OverflowError):
        reason = f"is not a time ({form})" if form in TIME_FORMATS and date else "is not a time"
        raise ValueError(reason) from None


def _numeric_date(date: re.Match[str], form: str | None) -> datetime:
    first, second, third = int(date[1]), int(date[3]), int(date[4])
    if len(date[1]) > 2:
        year, month, day = first, second, third
    else:
        year = third
        if len(date[4]) <= 2:
            year += 2000 if year < 69 else 1900  # the POSIX rule for two-digit years
        day, month = (first, second) if form == "day_first" else (second, first)
    time = _iso_time(date[5] or "0:00")
    return datetime.fromisoformat(f"{year:04}-{month:02}-{day:02}T{time}")


def _iso_time(text: str) -> str:
    """Convert a time of day such as `1:05 PM GMT` to ISO 8601."""
    clock = _CLOCK.fullmatch(text)
    if clock is None:
        raise ValueError
    hour_digits, minute, second, am_or_pm, offset = clock.groups(default="")
    hour = int(hour_digits)
    if am_or_pm:
        if hour > 23 or (hour > 12 and am_or_pm.upper() == "AM"):
            raise ValueError
        hour %= 12
        if am_or_pm.upper() == "PM":
            hour += 12
    if offset in ("UTC", "GMT"):
        offset = "Z"
    return f"{hour:02}:{minute}:{second or '00'}{offset}"


def _worded_date(text: str) -> datetime:
    """Parse a date that has a month's name.

    dateutil fills absent parts from a default. Parsing with two different defaults therefore
    detects an incomplete date.
    """
    if len(text) > 64 or not re.search("[A-Za-z]{3}", text):
        raise ValueError

    def offset(name: str | None, seconds: int | None) -> int | None:
        if name and seconds is None:
            raise ValueError  # an abbreviation such as CST names several zones
        return seconds

    one = dateutil.parser.parse(text, default=datetime(1, 1, 1), tzinfos=offset)
    other = dateutil.parser.parse(text, default=datetime(2, 2, 2), tzinfos=offset)
    if one != other:
        raise ValueError
    return one
