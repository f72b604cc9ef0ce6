"""Format 2. It only adds, so no row of format 1 is rewritten."""

from alembic import op
from sqlalchemy import Column, Double, Text, text

revision = "0002"
down_revision = "0001"


def upgrade() -> None:
    op.create_table(
        "users",
        Column("name", Text, primary_key=True),
        Column("role", Text, nullable=False),
        Column("owners", Text),
        Column("removed", Double),
    )
    op.create_table(
        "tokens",
        Column("id", Text, primary_key=True),
        Column("name", Text, nullable=False),
        Column("digest", Text, nullable=False),
        Column("until", Double),
    )
    op.add_column("workers", Column("engine", Text))
    op.add_column("inbox", Column("sent_to", Text))
    op.add_column("inbox", Column("closed_by", Text))
    op.add_column("deliveries", Column("discarded_by", Text))
    is_due = text("due IS NOT NULL")
    op.create_index(
        "runs_due_by_pipeline",
        "runs",
        ["pipeline", "due"],
        sqlite_where=is_due,
        postgresql_where=is_due,
    )
