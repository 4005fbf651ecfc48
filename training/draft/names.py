"""Common column names for each role. Each list is in order of preference."""

import re
from collections.abc import Iterable, Sequence
from typing import Protocol, TypeVar


def _names(text: str) -> list[str]:
    return text.split()


PEOPLE = _names(
    "user customer visitor member client account reader buyer shopper reviewer listener viewer "
    "player subscriber student household profile person uid cust usr userpseudo fullvisitor "
    "anonymous distinct cookie kunde kunden cliente usuario utilisateur email"
)
BROWSERS = _names("anonymous anon visitor fullvisitor userpseudo cookie browser device")
PRODUCTS = _names("variantof parent parentsku parentproduct parentasin itemgroup")
SESSIONS = _names("session visit usersession sid")
ORDERS = _names("order invoice basket cart transaction receipt bill checkout playlist bestell")
REQUESTS = _names(
    "request req impression search srch query qid slate list pageview display serp "
    "auction recommendation"
)
SHOWN_LISTS = _names("impressions slate candidates shown shownitems results displayed inview")
LIST_OUTCOMES = _names("labels clicks clicked label click")
PLACES = _names("position pos slot rank listposition displayposition itemposition place")
ITEMS = _names(
    "item product movie film sku stock article book isbn track song video asin iid aid artist "
    "album game app anime show episode news post content recipe course business listing variant "
    "offer prod goods upc ean gtin ad adgroup venue hotel restaurant artikel produkt producto "
    "produit itemname productname itemdescription page url"
)
OUTCOMES = _names("label target click clicked clk converted conversion purchased bought liked y")
RATINGS = _names("rating stars overall")
TIMES = _names("timestamp time datetime date ts at dat epoch hour")
POSITIONS = _names(
    "position pos sequence seq step ordernumber addtocartorder timeframe timestamp time ts rank"
)
EVENTS = _names(
    "event eventtype eventname action actiontype behavior behaviour behaviortype behaviourtype "
    "interaction interactiontype activity activitytype type"
)
VAGUE_ORDERS = _names("name id number reference ref ticket")  # `Name` is Shopify's
QUANTITIES = _names("quantity qty units menge")
COUNTS = _names(
    "weight plays playcount listens listencount count cnt views viewcount clicks clickcount "
    "playtime playtimeforever hours hoursplayed watchtime frequency strength"
)

APPEARANCE_WORDS = set(
    _names(
        "published publish publication pub created released release listed launched launch "
        "posted added uploaded"
    )
)
CONTEXT_WORDS = set(
    _names(
        "device platform os browser environment referrer referer locale language country "
        "region city gender age"
    )
)
SAMPLING_WORDS = set(_names("sample sampling instance example row importance"))
ID_WORDS = set(_names("id code no key zip postcode sku isbn asin uid uuid hash pid sid cid iid"))
CATEGORY_WORDS = set(
    _names(
        "brand category cate cat group type class store shop seller vendor supplier campaign "
        "advertiser customer region city country segment department aisle genre channel occupation"
    )
)
MEASURE_WORDS = set(
    _names(
        "price amount cost total value count num size income salary revenue sales age days "
        "duration seconds length weight views clicks qty quantity balance population "
        "prices counts cnt n stock inventory units available impressions purchases orders likes "
        "visits sold reviews"
    )
)
TEXT_WORDS = set(_names("title name description desc text summary abstract headline plot body"))
REVIEW_WORDS = set(_names("review summary comment comments feedback headline body text title"))
_MONGO_TYPE = re.compile(r"(\.\$(oid|date|number[A-Z]\w+))+$")  # as in `userId.$oid`
_ID_SUFFIXES = {"id", "ids", "code", "no", "nr", "num", "number", "key", "uuid"}


class Named(Protocol):
    @property
    def name(self) -> str: ...


Column = TypeVar("Column", bound=Named)


def words(name: str) -> list[str]:
    """Return the lower-case words of a snake or camel case name, without RecBole's `:token`."""
    name = re.sub(r":(token|float)(_seq)?$", "", name)
    return [word.lower() for word in re.findall(r"[A-Z]+(?![a-z])|[A-Z]?[a-z]+", name)]


def own_words(name: str) -> list[str]:
    """Return the words of a name, or of a dotted path's last step. `items[].id` gives `item id`."""
    *parents, last = _MONGO_TYPE.sub("", name).split(".")
    own = words(last)
    if last.endswith("[]") and own:
        return [word.removesuffix("s") for word in own]
    if parents and set(own) <= _ID_SUFFIXES:
        return [word.removesuffix("s") for word in words(parents[-1])] + own
    return own


def named_like(
    columns: Iterable[Column], usual: Sequence[str], loosely: bool = False
) -> list[Column]:
    """Return the columns whose names match one of `usual`, best match first.

    `CustomerID` matches `customer`, and `is_click` matches `click`. With `loosely`,
    `web_customer_id` matches `customer` too. Between equal matches, a name that also says `id`
    comes first.
    """
    ranked = []
    for place, column in enumerate(columns):
        own = [word for word in own_words(column.name) if word != "is"]
        main = [word for word in own if word not in _ID_SUFFIXES]
        whole = "".join(own)
        spellings = {whole, "".join(main), re.sub("(id|code|no|nr|nummer)$", "", whole)}
        says_id = len(main) < len(own) or whole.endswith("id")
        endings = set(main[-1:]) if loosely and (says_id or ID_WORDS & set(main[-1:])) else set()
        for rank, name in enumerate(usual):
            if name in spellings or name in endings:
                ranked.append((name not in spellings, rank, not says_id, place, column))
                break
    return [entry[-1] for entry in sorted(ranked, key=lambda entry: entry[:-1])]


def names_an_id(name: str) -> bool:
    own = words(name)
    joined_to_id = {word.removesuffix("id") for word in own if word.endswith("id")}
    known = {*PEOPLE, *SESSIONS, *ORDERS, *ITEMS, *CATEGORY_WORDS}
    if name.endswith(":token") or ID_WORDS & set(own) or joined_to_id & known:
        return True
    return bool(CATEGORY_WORDS & set(own[-1:]))


def names_a_time(name: str) -> bool:
    own = words(name)
    return bool(set(TIMES) & set(own)) or "".join(own).endswith(("date", "time", "timestamp"))
