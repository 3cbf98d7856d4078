"""The user's own agent as the source of episodes. docs/agents.md describes what it sees.

1. runner.py gives each episode a key, and has workers.py start the user's function in a process (worker.py).
2. The function's requests reach endpoint.py. chat_completions.py or responses.py reads each into a `Call`.
3. episode.py finds the ids that the call stands for and samples a turn, which replies.py reads.
4. When the function ends, segments.py joins the turns into the sequences that are stored and trained on.
"""
