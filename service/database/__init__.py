"""The common layer over SQLite and PostgreSQL, and the tables of jobs, schedules and versions."""
