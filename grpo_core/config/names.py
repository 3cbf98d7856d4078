"""The names of the built-in verifiers and tools, which are values of settings.

Their code is in `rewards/verifiers/catalogue.py` and `envs/catalogue.py`, and takes much longer to import.
"""

import difflib

VERIFIER_NAMES = tuple(
    """gsm8k math strict_math ifeval ifeval_old flan string_matcher string_f1 puzzle
    re_search re_search_f1 max_length up_to_max_length passthrough code code_stdio
    general-quality general-quality_ref general-quality_rubric
    general-web_instruct_general_verifier general-factuality general-safety
    general-refusal general-creative_writing rubric""".split()  # noqa: SIM905
)
TOOL_NAMES = tuple(
    """python generic_sandbox serper_search s2_search jina_browse crawl4ai_browse generic_mcp dr_agent_mcp
    counter guess_number wordle""".split()  # noqa: SIM905
)


def unknown_verifier(name: str) -> str:
    """What to tell the user who gave that name."""
    if close := difflib.get_close_matches(name, VERIFIER_NAMES, n=1):
        return f"unknown verifier {name!r}: did you mean {close[0]!r}?"
    return f"unknown verifier {name!r}: choose from {', '.join(VERIFIER_NAMES)}"
