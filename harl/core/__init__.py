"""Words that every layer shares. Nothing here imports TVM."""

__version__ = "0.1.0"
PLAN_KEY = "harl.plan"
"""The annotation in which a stock schedule carries a plan. `import harl` needs it."""
