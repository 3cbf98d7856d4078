"""What `grpo doctor` says to try after a failure."""

import io

import pytest

from grpo_core import InputError, RunError

pytestmark = pytest.mark.slow


@pytest.mark.parametrize(
    ("check", "kind", "is_cured"),
    [
        ("storage", InputError, True),
        ("layout", InputError, False),
        ("layout", RunError, False),
        ("start", InputError, False),
        ("start", RunError, True),
    ],
)
def test_a_cure_follows_only_a_failure_that_it_could_mend(check, kind, is_cured):
    from grpo_flows.cli.doctor import CURES, _show_each

    def fail():
        raise kind("The cause.")

    with pytest.raises(kind) as caught:
        _show_each({check: fail}, io.StringIO())
    assert str(caught.value).splitlines() == ["The cause.", *([CURES[check]] if is_cured else [])]
