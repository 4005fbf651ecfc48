"""The live log: its database, what is written to it, and how a process follows it."""
