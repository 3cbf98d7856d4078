"""The password of a user's Prefect servers. It is kept in their Prefect profile, where `prefect` looks."""

import fcntl
import secrets

from prefect.context import get_settings_context
from prefect.settings import (
    PREFECT_API_AUTH_STRING,
    get_current_settings,
    load_profiles,
    save_profiles,
)

OWN_PROFILE = "grpo"


def new_password() -> str:
    """As Prefect has it: USER:PASSWORD."""
    return f"grpo:{secrets.token_hex(16)}"


def stored_password(api_url: str) -> tuple[str, str]:
    """It is made on first use. Also returns the command that shows it. Raises OSError."""
    settings, profile = get_current_settings(), get_settings_context().profile
    # A profile that is in use for another server would be broken by our password, or give us that server's.
    url = (settings.api.url or api_url).replace("localhost", "127.0.0.1").rstrip("/")
    is_free = url == api_url and not settings.api.key
    name = profile.name if is_free else OWN_PROFILE
    command = f"prefect {'' if is_free else f'--profile {name} '}config view --show-secrets"
    path = settings.profiles_path
    assert path
    path.parent.mkdir(0o700, parents=True, exist_ok=True)
    with path.open("a") as file:
        fcntl.flock(file, fcntl.LOCK_EX)  # the runs of a sweep start together
        path.chmod(0o600)
        if is_free and settings.api.auth_string:  # perhaps from the environment, which outranks the profile
            return settings.api.auth_string.get_secret_value(), command
        profiles = load_profiles()
        password = name in profiles and profiles[name].settings.get(PREFECT_API_AUTH_STRING)
        if not password:
            profiles.update_profile(name, {PREFECT_API_AUTH_STRING: (password := new_password())}, path)
            save_profiles(profiles)
    return str(password), command
