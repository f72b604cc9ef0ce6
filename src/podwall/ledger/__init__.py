"""Durable storage: SQLAlchemy Core over SQLite and PostgreSQL. All SQL lives here."""
