"""Unity Catalog: governed functions as stages, a registry of contracts, and the exported tables."""

from podwall.base.extras import needs_extra

with needs_extra("unity", "Using Unity Catalog"):
    from podwall.integrations.unity.functions import function_stage

__all__ = ["function_stage"]
