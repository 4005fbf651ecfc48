"""Raw values to numbers, labels, lists and times. Each raises ValueError with a reason."""

import json
import math
import re
from datetime import UTC, datetime, timedelta, tzinfo

import dateutil.parser

TIME_FORMATS = (
    "epoch",
    "epoch_seconds",
    "epoch_milliseconds",
    "day_first",
    "month_first",
    "spreadsheet_days",
)

BLANK_WORDS = frozenset({"", "na", "n/a", "#n/a", "nan", "null", "none", "\\n"})
_TRUTH = {
    **dict.fromkeys(("true", "yes", "t", "y"), 1.0),
    **dict.fromkeys(("false", "no", "f", "n"), 0.0),
}
_GAPS = r" '\u2019\u00a0\u202f"
_WITH_POINT = re.compile(rf"[-+]?[1-9]\d{{0,2}}(?:[,{_GAPS}]\d{{3}})+(?:\.\d*)?")
_WITH_COMMA = re.compile(
    rf"[-+]?(?:[1-9]\d{{0,2}}(?:[.{_GAPS}]\d{{3}})+(?:,\d*)?|\d*,\d+(?:[eE][-+]?\d+)?)"
)
_EITHER = re.compile(r"[-+]?[1-9]\d{0,2}[.,]\d{3}")
_DATE = re.compile(r"(\d{1,4})([-/.])(\d{1,2})\2(\d{1,4})(?:,?[ T]+(.+))?")
_CLOCK = re.compile(
    r"(\d{1,2}):(\d\d)(?::(\d\d)(?:[.,]\d+)?)?\s*([AaPp][Mm])?\s*(Z|UTC|GMT|[-+]\d\d:?\d\d)?"
)
_COMPACT_DATES = {
    8: ("%Y%m%d", "%y%m%d%H"),
    10: ("%Y%m%d%H",),
    12: ("%Y%m%d%H%M",),
    14: ("%Y%m%d%H%M%S",),
}
_SPREADSHEET_DAYS = re.compile(r"[3-5]\d{4}(\.\d*)?")  # 1982 to 2064, or a morning in 1970
_QUOTE = re.compile("['\"]")
_UP_TO_QUOTE = {quote: re.compile(rf"(?:[^{quote}\\]|\\.)*+") for quote in "'\""}
MAX_TIME_LENGTH = 200  # the patterns of dates and clocks are quadratic in runs of spaces
_LAST_SECOND = 253402000000.0  # datetime ends with the year 9999


def decimal_mark(text: str) -> str | None:
    """The decimal mark that this number proves its file to use, if it proves one."""
    if _EITHER.fullmatch(text) or not ("." in text or "," in text):
        return None
    if _WITH_COMMA.fullmatch(text):
        return ","
    return "." if _WITH_POINT.fullmatch(text) or re.fullmatch(r"[-+]?\d*\.\d+", text) else None


def with_decimal_point(text: str, decimal: str | None) -> str:
    """A number as Python writes it. Without a known mark, `1,234` is left as it is."""
    if _EITHER.fullmatch(text) and decimal is None:
        return text
    mark = decimal if _EITHER.fullmatch(text) else decimal_mark(text) or "."
    if mark == "," and _WITH_COMMA.fullmatch(text):
        return re.sub(rf"[.{_GAPS}]", "", text).replace(",", ".")
    return re.sub(rf"[,{_GAPS}]", "", text) if _WITH_POINT.fullmatch(text) else text


def parse_number(value: object) -> float:
    """NaN when the value is missing."""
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
    text = str(value).strip().replace("\u2212", "-")
    if text.casefold() in BLANK_WORDS:
        return math.nan
    if text.casefold() in ("true", "false"):
        return _TRUTH[text.casefold()]
    if "," in text and _EITHER.fullmatch(text):
        raise ValueError("may have a decimal or a thousands comma; say which in `format.decimal`")
    try:
        return float(with_decimal_point(text, None).replace("_", "x"))
    except ValueError:
        raise ValueError("is not a number") from None


def parse_finite(value: object) -> float:
    number = parse_number(value)
    if not abs(number) < 1e30:
        raise ValueError("is missing" if math.isnan(number) else "is too large")
    return number


def parse_weight(value: object) -> float:
    if (number := parse_finite(value)) < 0:
        raise ValueError("is negative, so it cannot be a weight")
    return number


def parse_binary(value: object) -> float:
    if isinstance(value, str) and (word := value.strip().casefold()) in _TRUTH:
        return _TRUTH[word]
    try:
        number = parse_number(value)
    except ValueError:
        number = math.inf
    if math.isnan(number):
        raise ValueError("is missing, and a row needs a label")
    if number not in (0, 1, -1):
        raise ValueError(
            "is not 0/1, -1/1, true/false or yes/no; to make a label of it, "
            "give `label` a `column` and `at_least` or `in`"
        )
    return float(number == 1)


def parse_list(value: object, separator: str) -> list[object]:
    """The members of a list, of a JSON array, or of text cut at `separator`."""
    if isinstance(value, list):
        return value
    if not isinstance(value, str):
        return [] if value is None else [value]
    text = value.strip()
    if text[:1] == "[" and text[-1:] == "]":
        # As text, `1e3` and `1.50` stay the ids that they are. Single quotes are pandas' lists.
        for array in (text, text.replace("'", '"')):
            try:
                return list(json.loads(array, parse_float=str, parse_int=str, strict=False))
            except (ValueError, RecursionError):
                continue
        if text[1:2] in "'\"" or separator not in text:
            return _loose_list(text)
    return [part for part in text.split(separator) if part.strip()]


def _loose_list(text: str) -> list[object]:
    """The quoted members of a list that is not JSON, such as Python's or NumPy's.

    A quote that is never closed is passed over. Those of its kind that the attempt ran past were
    escaped, and would fail at the same place. Trying each of them would take quadratic time.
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


def parse_bound(value: float | str) -> tuple[float, bool]:
    """A filter's limit, and whether it is a time."""
    try:
        return parse_finite(value), False
    except ValueError:
        try:
            return _seconds(datetime.fromisoformat(str(value)), UTC), True
        except ValueError:
            raise ValueError("should be a number or an ISO time") from None


class AmbiguousTimeError(ValueError):
    """The value has two readings. Other values of its column may rule one out."""


def parse_time(value: object, form: str | None = None, zone: tzinfo = UTC) -> float:
    """Seconds since 1970, or NaN when missing. A time without an offset is in `zone`."""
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
            if text.casefold() not in BLANK_WORDS and not re.match(r"\d{4}-\d\d-\d\d", text):
                raise ValueError(f"does not fit the format {form!r}") from None
    try:
        number = float(text)
    except ValueError:
        return (
            math.nan if text.casefold() in BLANK_WORDS | {"nat"} else _text_time(text, form, zone)
        )
    if form == "spreadsheet_days" and 0 <= number < 2e6:
        return _seconds(datetime(1899, 12, 30) + timedelta(seconds=round(number * 86400)), zone)
    return _epoch(number, text, form)


def time_form(text: str) -> str | None:
    """The format that this value proves its column to have, if it proves one."""
    if len(text) > MAX_TIME_LENGTH:
        return None
    if match := _DATE.fullmatch(text):
        if len(match[1]) > 2 or max(int(match[1]), int(match[3])) <= 12:
            return None
        return "day_first" if int(match[1]) > 12 else "month_first"
    in_doubt = _compact_form(text) or _SPREADSHEET_DAYS.fullmatch(text)
    return "epoch" if re.fullmatch(r"-?\d+(\.\d*)?", text) and not in_doubt else None


def _compact_form(text: str) -> str | None:
    digits = text.removesuffix(".0")
    for form in _COMPACT_DATES.get(len(digits), ()):
        try:
            moment = datetime.strptime(digits, form)
        except ValueError:
            continue
        if 1970 <= moment.year <= 2100 and moment.strftime(form) == digits:
            return form
    return None


def _epoch(number: float, text: str, form: str | None) -> float:
    if form == "epoch_milliseconds":
        number /= 1000
    elif form != "epoch_seconds":
        if form != "epoch" and (compact := _compact_form(text)):
            raise AmbiguousTimeError(
                "could be an epoch time or a date without separators; give the feature "
                f"`format: epoch` or `format: '{compact}'`"
            )
        if form != "epoch" and _SPREADSHEET_DAYS.fullmatch(text):
            raise AmbiguousTimeError(
                "could be an epoch time or a spreadsheet's count of days; give the feature "
                "`format: epoch` or `format: spreadsheet_days`"
            )
        # Read as seconds, a larger number would be past the year 5000.
        while 1e11 <= abs(number) < 1e20:
            number /= 1000
    if number > _LAST_SECOND or number < -6e10:
        raise ValueError("is out of range for a time")
    return number


def _seconds(moment: datetime, zone: tzinfo) -> float:
    if not 1 < moment.year < 9999:
        raise ValueError("is out of range for a time")
    return (moment if moment.tzinfo else moment.replace(tzinfo=zone)).timestamp()


def _text_time(text: str, form: str | None, zone: tzinfo) -> float:
    try:
        return _seconds(datetime.fromisoformat(text), zone)
    except ValueError:
        pass
    date = _DATE.fullmatch(text)
    if date and len(date[1]) <= 2 and int(date[1]) != int(date[3]):
        form = form if form in ("day_first", "month_first") else time_form(text)
        if form is None:
            raise AmbiguousTimeError(
                "could be day-first or month-first; give the feature "
                "`type: time` with `format: day_first` or `format: month_first`"
            )
    try:
        return _seconds(_numeric_date(date, form) if date else _worded_date(text), zone)
    except (ValueError, OverflowError):
        raise ValueError(f"is not a time{f' ({form})' if form and date else ''}") from None


def _numeric_date(date: re.Match[str], form: str | None) -> datetime:
    first, second, third = int(date[1]), int(date[3]), int(date[4])
    if len(date[1]) > 2:
        year, month, day = first, second, third
    else:
        year = third if len(date[4]) > 2 else third + (2000 if third < 69 else 1900)
        day, month = (first, second) if form == "day_first" else (second, first)
    clock = _CLOCK.fullmatch(date[5] or "0:00")
    if clock is None:
        raise ValueError
    hour = int(clock[1]) % 12 + 12 * (clock[4].upper() == "PM") if clock[4] else int(clock[1])
    offset = {None: "", "UTC": "Z", "GMT": "Z"}.get(clock[5], clock[5])
    time = f"{hour:02}:{clock[2]}:{clock[3] or '00'}{offset}"
    return datetime.fromisoformat(f"{year:04}-{month:02}-{day:02}T{time}")


def _worded_date(text: str) -> datetime:
    """Dates with a month's name. dateutil fills in what is absent, so it gets two chances to."""
    if len(text) > 64 or not re.search("[A-Za-z]{3}", text):
        raise ValueError

    def offset(name: str | None, seconds: int | None) -> int | None:
        if name and seconds is None:
            raise ValueError  # an abbreviation such as CST names several zones
        return seconds

    one, other = (
        dateutil.parser.parse(text, default=datetime(n, n, n), tzinfos=offset) for n in (1, 2)
    )
    if one != other:
        raise ValueError
    return one
