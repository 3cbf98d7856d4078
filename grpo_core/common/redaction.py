"""Keeps secrets out of all that is stored or shown. It imports nothing but the standard library."""

import json
import os
import re
from collections.abc import Callable
from functools import lru_cache, partial
from typing import Any
from urllib.parse import quote, quote_plus, unquote

MIN_SECRET_CHARS = 8  # a shorter value would also match ordinary text

_SECRET_VARIABLE = re.compile(
    r"(KEYS?|TOKEN|SECRETS?|PASSWORD|PASSWD|PASSPHRASE|CREDENTIALS?|WEBHOOK|COOKIE|CONNECTION_STRING"
    r"|(^|_)(AUTH|AUTHORIZATION|BEARER|PASS|PAT|DSN))(_|\d|$)",
    re.IGNORECASE,
)
# Any text may hold the value of PROMPT_KEY=question, EOS_TOKEN=<|im_end|> or DB_PASSWORD=postgres.
_ORDINARY = re.compile(r"[A-Za-z][a-z]{0,13}([_. ][a-z]{1,13}){0,2}|[A-Z]{,13}|<.*>|\[\w+\]|\d{,10}")
_SURELY_SECRET_VARIABLE = re.compile(r"(API_?KEY|SECRET(_KEY)?|PASSWORD|PASSWD|PASSPHRASE)$", re.IGNORECASE)
_TEXT_SETTINGS = ("stop_strings", "template_kwargs")  # a URL in these is for the model to read
_SECRET_PARAMETER = re.compile(
    r".*(token|secret|password|passwd|signature|credentials?|(api|access|subscription|rl)[-_]?key(id)?)"
    r"|key|sig|pwd|pass|auth|authorization|jwt|hmac",
    re.IGNORECASE,
)
# What a signed link of S3, Google, CloudFront or Azure holds beside its signature, and changes on renewal.
_SIGNING_PARAMETER = re.compile(
    r"x-(amz|goog|oss)-.*|exp(ires|iry)?|policy|key-pair-id|googleaccessid|s[veptri]|spr|sip|ss|srt|sk\w{1,3}",
    re.IGNORECASE,
)
# People leave a password's `/` and `@` unescaped. Digits after the colon and before a slash are a port.
_USER = re.compile(
    r"(?P<web>\bhttps?)?://(?:(?P<token>[^\s/?#:@\"]++)"
    r"|(?P<user>[^\s/?#:\[\"]*+):(?!:|\d*[/?#])(?P<password>[^\s@\"]{0,256}(?:@[^\s/?#@\"]*)*))@",
    re.IGNORECASE,
)
# It ends before a sentence's punctuation, and before the `:function` of a link to a Python file.
_QUERY = re.compile(
    r"(?<=\.py)\?[^\s?#\"'<>:]++(?=:\w)|\?[^\s?#\"'<>=]++=(?:[^\s?#\"'<>]*[^\s?#\"'<>:;,.)\]])?"
)


def redact(text: str) -> str:
    """For a message: without the environment's secrets, or the credentials of any URL. Cut it afterwards."""
    return without_credentials(_named(text, is_data=False))


def without_secrets(text: str) -> str:
    """For data: with `$NAME` for each secret value of the environment that cannot be there by chance."""
    return _named(text, is_data=True)


def secret_remover() -> Callable[[str], str]:
    """`without_secrets` for the environment as it is now. Reading that takes far longer than a short text."""
    return partial(_replaced, _secrets(tuple(os.environ.items()), True))


def without_credentials(url: str) -> str:
    """Less its password, keys and signature, so that a renewed link gives the same result.

    The rest of a query stays, as it may say which file is meant. Any text with URLs in it will do.
    """
    return _QUERY.sub(_public_query, _USER.sub(_public_user, url))


def in_strings(value: Any, clean: Callable[[str], str] | None = None) -> Any:
    """A copy of JSON data with each string through `clean`. Unset: settings, whose URLs lose credentials."""
    if isinstance(value, dict):
        kept = () if clean else _TEXT_SETTINGS
        return {
            in_strings(key, clean): item if key in kept else in_strings(item, clean)
            for key, item in value.items()
        }
    if isinstance(value, list | tuple):
        return [in_strings(item, clean) for item in value]
    if isinstance(value, str) and (clean or "://" in value):
        return (clean or without_credentials)(value)
    return value


def _named(text: str, is_data: bool) -> str:
    return _replaced(_secrets(tuple(os.environ.items()), is_data), text)


def _replaced(secrets: list[tuple[str, str]], text: str) -> str:
    for value, name in secrets:
        text = text.replace(value, f"${name}")
    return text


def _public_user(match: re.Match[str]) -> str:
    """On the web a lone user is a token. Elsewhere it is part of the address, as in abfs://container@account."""
    if match["web"]:
        return f"{match['web']}://"
    user = match["user"] or match["token"]
    return f"://{user}@" if user else "://"


def _public_query(match: re.Match[str]) -> str:
    pairs = [(pair.partition("=")[0], pair) for pair in match[0][1:].split("&")]
    public = [(name, pair) for name, pair in pairs if not _SECRET_PARAMETER.fullmatch(name)]
    if public == pairs:
        return match[0]
    kept = "&".join(pair for name, pair in public if not _SIGNING_PARAMETER.fullmatch(name))
    return kept and f"?{kept}"


@lru_cache(maxsize=2)
def _secrets(environment: tuple[tuple[str, str], ...], is_data: bool) -> list[tuple[str, str]]:
    """Each way that one is written, with its variable. The longest come first, as one may hold another."""
    found: dict[str, str] = {}
    for name, value in environment:
        values = [unquote(match["password"] or "") for match in _USER.finditer(value)]
        if _SECRET_VARIABLE.search(name) and not (os.path.isabs(value) and os.path.exists(value)):
            values.append(value.strip())
        is_sure = not is_data and _SURELY_SECRET_VARIABLE.search(name)
        for secret in values:
            if len(secret) >= MIN_SECRET_CHARS and (is_sure or not _ORDINARY.fullmatch(secret)):
                raw = os.fsencode(secret)
                spellings = secret, quote(raw), quote(raw, ""), quote_plus(raw), json.dumps(secret)[1:-1]
                found |= dict.fromkeys(spellings, name)
    return sorted(found.items(), key=lambda item: -len(item[0]))
