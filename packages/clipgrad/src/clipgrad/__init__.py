"""The true gradient norm, and clipping, on every parallel layout."""
