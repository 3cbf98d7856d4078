"""The built-in tools and environments, by name. Naming one imports nothing."""

BUILT_IN = {
    "python": "grpo_core.envs.code:Python",
    "generic_sandbox": "grpo_core.envs.code:Sandbox",
    "serper_search": "grpo_core.envs.search:SerperSearch",
    "s2_search": "grpo_core.envs.search:SemanticScholarSearch",
    "jina_browse": "grpo_core.envs.browse:JinaBrowse",
    "crawl4ai_browse": "grpo_core.envs.browse:Crawl4aiBrowse",
    "generic_mcp": "grpo_core.envs.mcp_client:McpTools",
    "dr_agent_mcp": "grpo_core.envs.dr_agent:DrAgentTools",
    "counter": "grpo_core.envs.games:Counter",
    "guess_number": "grpo_core.envs.games:GuessNumber",
    "wordle": "grpo_core.envs.games:Wordle",
}
GAMES = frozenset({"counter", "guess_number", "wordle"})
"""Those that give rewards."""
RUN_CODE = frozenset({"python", "generic_sandbox"})
"""Those that are told of `allow_unsandboxed_code`."""
SHARED = frozenset(BUILT_IN) - GAMES - {"generic_sandbox"}
"""Those with no state, of which one object serves every episode at once."""
