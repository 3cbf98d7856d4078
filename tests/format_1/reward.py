def reward(samples):
    return [sum(sample.response.encode()) % 5 for sample in samples]
