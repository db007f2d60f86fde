"""The command-line interface: arguments, progress bars and output."""
