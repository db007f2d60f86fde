"""Tests of complete commands, with files, subprocesses and a Hub."""
