"""Latents and rates for a lab's own recording, in the order and with the ids of its trials and units."""
