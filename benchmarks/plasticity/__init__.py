"""Plastic networks, against Brian2."""
