"""The techniques that make a run fit, each outside the model that it acts on."""
