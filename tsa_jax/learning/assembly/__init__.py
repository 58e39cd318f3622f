"""From the free filters that EM leaves to a model with no more parts than the pairs call for."""
