"""What a run shows: its progress, its summary, and the report on its folder."""
