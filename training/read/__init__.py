"""Reads data files of any supported format as chunks of text columns."""
