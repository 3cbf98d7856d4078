"""The password of a user's Prefect servers: in a file of theirs, and in a header of their Prefect clients."""

import fcntl
import json
import os
import secrets
from pathlib import Path

from prefect.context import get_settings_context
from prefect.settings import PREFECT_CLIENT_CUSTOM_HEADERS, get_current_settings, load_profiles, save_profiles

# Not PREFECT_API_AUTH_STRING: a client sends that in place of its API key, so Prefect Cloud would refuse it.
HEADER = "x-grpo-password"


def new_password() -> str:
    """As Prefect has it: USER:PASSWORD."""
    return f"grpo:{secrets.token_hex(16)}"


def stored_password(api_url: str) -> tuple[str, Path]:
    """It is made on first use. Also returns its file. Raises OSError."""
    path = get_current_settings().home / "grpo-password"
    path.parent.mkdir(0o700, parents=True, exist_ok=True)
    with open(path, "a+", opener=lambda name, flags: os.open(name, flags, 0o600)) as file:
        fcntl.flock(file, fcntl.LOCK_EX)  # the runs of a sweep start together
        if not (password := path.read_text().strip()):
            print(password := new_password(), file=file, flush=True)
        _add_to_profile(password, api_url)
    return password, path


def _add_to_profile(password: str, api_url: str) -> None:
    """Unless it is in use for another server, which has no business seeing our password."""
    settings, name = get_current_settings(), get_settings_context().profile.name
    if settings.api.key or settings.api.url not in (None, api_url, api_url.replace("127.0.0.1", "localhost")):
        return
    profiles, path = load_profiles(), settings.profiles_path
    stored = profiles[name].settings.get(PREFECT_CLIENT_CUSTOM_HEADERS, {}) if name in profiles else {}
    headers = json.loads(stored) if isinstance(stored, str) else stored
    if path and headers.get(HEADER) != password:
        path.touch()
        path.chmod(0o600)
        ours = json.dumps(headers | {HEADER: password})
        profiles.update_profile(name, {PREFECT_CLIENT_CUSTOM_HEADERS: ours}, path)
        save_profiles(profiles)
