"""Output formats for other programs."""
