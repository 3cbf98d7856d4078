"""Moving weights from the learner into running engines."""
