"""The opening of a report: whether a model beats simple baselines, and a few of its lists."""
