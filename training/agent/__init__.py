"""Pretraining of the agent, and of the controller of its learning rate."""
