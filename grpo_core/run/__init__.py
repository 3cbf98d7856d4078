"""Before a run takes a GPU: checking its inputs, and opening its folder."""
