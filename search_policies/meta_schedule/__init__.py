"""The engine as a MetaSchedule search strategy."""
