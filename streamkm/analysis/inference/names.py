"""The words in field names that indicate a role."""

import re

CONTACT_WORDS = {"phone", "zip", "zipcode", "postcode", "ip", "ipaddress"}
ID_WORDS = CONTACT_WORDS | {"id", "uuid", "guid", "key", "pk", "sku", "email"}
NUMBERING_WORDS = {"no", "nr", "num", "number", "ref", "reference"}
POSITION_WORDS = {"offset", "partition", "lsn", "seq", "sequence"}  # of a message in a log
PERSON_WORDS = {
    *("user", "uid", "customer", "cust", "client", "account", "member", "player", "subscriber"),
    *("buyer", "payer", "shopper", "patient", "person"),
}
# These identify an entity too, but the id of a person has priority.
ENTITY_WORDS = PERSON_WORDS | {
    *("visitor", "anonymous", "pseudo", "distinct", "duid", "device", "card", "cc", "sender"),
    *("host", "hostname", "sensor", "machine", "vehicle", "subject", "aggregate", "entity"),
}
# A document groups the events of one purchase or one visit.
PURCHASE_WORDS = {"invoice", "order", "receipt", "transaction", "txn", "basket", "booking", "bill"}
DOCUMENT_WORDS = PURCHASE_WORDS | {"session", "visit", "ticket", "payment", "document", "doc"}
MESSAGE_WORDS = {"message", "msg", "event", "request", "trace", "span", "insert", "ce", "tx"}

TIME_WORDS = {"time", "timestamp", "tstamp", "ts", "date", "datetime", "at", "epoch"}
DATE_WORDS = {"when", "day", "on", "created", "updated", "joined", "signup", "seen"}
# Times of something other than the event itself.
OTHER_TIME_WORDS = {
    *("birth", "dob", "signup", "joined", "registered", "first", "previous", "expiry", "expires"),
    *("due", "ship", "shipped", "delivery", "end", "sent", "received", "original", "etl", "load"),
}

AMOUNT_WORDS = {"amount", "amt", "revenue", "spend", "spent", "sales", "total", "subtotal", "paid"}
PRICE_WORDS = {"price", "unitprice", "cost", "fare"}
QUANTITY_WORDS = {"quantity", "qty", "units"}
# With one of these, a number is not the amount that an event is worth.
NON_AMOUNT_WORDS = QUANTITY_WORDS | {
    *("tax", "discount", "shipping", "fee", "refund", "refunded", "balance", "lifetime", "ltv"),
    *("count", "items", "time", "duration", "bytes"),
}
ACTION_WORDS = {"event", "action", "type", "activity", "behavior"}

OUTCOME_WORDS = {"y", "label", "target", "class", "cluster", "segment", "outcome"}
CODE_WORDS = {
    *("type", "code", "category", "kind", "status", "channel", "region", "country", "state"),
    *("zone", "browser", "os", "system", "systems", "platform", "gender", "sex", "port", "flags"),
}
# Objects that describe the delivery of an event, and not the event.
METADATA_OBJECTS = {"$key", "$headers", "context", "_metadata", "integrations", "scope"}
# Numbers that describe the sender or the transport, by a pattern for the last words of the name.
_TECHNICAL_NUMBERS = {
    "a version number": r"version|revision",
    "a port, a process id or a bit mask": r"port|p?pid|flags",
    "an offset between clocks": r"(time ?zone|tz|utc|gmt|timestamp) offset( \w+)?",
    "a position in a batch or a log": r"(batch|bundle)( \w+)? index|(seq|sequence) (no|num|number)",
    "a count of dropped telemetry": r"dropped \w+ count",
    "a property of the display": (
        r"(screen|view|viewport|doc) ?(width|height|density)|color ?depth|[xy]offset (min|max)"
    ),
}

_WORD = re.compile(r"[A-Z]+(?![a-z])|[A-Z]?[a-z]+")
_ID_OWNERS = ENTITY_WORDS | DOCUMENT_WORDS | MESSAGE_WORDS


def split_words(name: str) -> list[str]:
    """Return the lower-case words of `name`, at least one. "userid" is "user" and "id"."""
    *words, last = [word.lower() for word in _WORD.findall(name)] or [""]
    for suffix in ("id", "no"):
        if last.endswith(suffix) and last.removesuffix(suffix) in _ID_OWNERS:
            return [*words, last.removesuffix(suffix), suffix]
    return [*words, last]


def describe_technical_number(name: str) -> str | None:
    """Return what a numeric field called `name` is, if it is no measurement of the event."""
    text = " ".join(split_words(name))
    matches = (
        description
        for description, pattern in _TECHNICAL_NUMBERS.items()
        if re.search(rf"\b(?:{pattern})$", text)
    )
    return next(matches, None)


def get_id_owner(name: str) -> str:
    """Return the word for what `name` identifies: "user" for "user_id", "user.name" and "user"."""
    suffixes = ID_WORDS | NUMBERING_WORDS | {"name"}
    return next((word for word in reversed(split_words(name)) if word not in suffixes), "")
