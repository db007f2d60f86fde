"""Where files are stored: a local directory, a Hub repository or a bucket."""
