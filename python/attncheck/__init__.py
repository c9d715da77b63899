"""Tells the author of an attention kernel whether it is right."""
