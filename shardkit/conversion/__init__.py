"""Conversion planning, comparison with a source, and exporters."""
