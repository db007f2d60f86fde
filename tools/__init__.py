"""Developer programs. Run each from the project root as `python -m tools.NAME`."""
