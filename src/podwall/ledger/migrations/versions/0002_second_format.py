"""Format 2. It only adds, so no row of format 1 is rewritten."""

from alembic import op
from sqlalchemy import Column, Text, text

revision = "0002"
down_revision = "0001"


def upgrade() -> None:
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
