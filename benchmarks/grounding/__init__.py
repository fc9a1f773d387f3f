"""Measurements of grounding: recorded conversations, scripted scenarios and cost."""
