"""Process groups, communicators, error propagation and the launcher."""
