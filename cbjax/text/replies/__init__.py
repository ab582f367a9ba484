"""A model's reply as its reasoning, its content and its tool calls."""
