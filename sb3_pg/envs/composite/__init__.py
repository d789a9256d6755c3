"""``Dict`` and ``Tuple`` spaces, nested to any depth, as the flat spaces that SB3's policies take."""
