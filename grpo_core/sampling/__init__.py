"""From a prompt to a stored row. Each file reads from top to bottom in the order that a sample takes.

1. sampler.py admits a prompt, as far ahead of training as lookahead.py allows. skipping.py may pass it over.
2. producer.py has it generated and then scored, on the engine and scorer that load_balancer.py assigns.
   With tools, generating is the loop in episode.py, and chat.py writes what lies between the policy's turns.
   With `rollout`, it is the user's own agent: see agents/.
3. sampler.py gives finished groups to a step, filters them, and commits them to the log.

evaluation.py takes held-out prompts through the same producer. episode_setup.py runs first, on the driver.

A *slot* is an epoch and a prompt's position in the data. A prompt's *turn* is its place in the shuffled order
of all epochs, while an episode's turn is one reply of the policy. A prompt's *memory* is what rewards keep of
it between epochs, such as rubrics. A step is *held* while it waits for a slow group that is due.
"""
