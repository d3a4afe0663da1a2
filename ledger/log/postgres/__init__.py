"""The log in PostgreSQL, reached directly or through a pooler in transaction mode."""
