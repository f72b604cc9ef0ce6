"""The ledger's history as append-only Delta Lake tables: `podwall export delta`."""

from podwall.base.extras import needs_extra

with needs_extra("delta", "Exporting to Delta Lake"):
    import deltalake  # noqa: F401
