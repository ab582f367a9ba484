"""Chooses each row's next token, on the device."""
