"""Data files of any form, as chunks of text columns."""
