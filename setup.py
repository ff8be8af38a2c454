"""pyproject.toml has the settings. This refuses to build a package that would lack its search."""

from pathlib import Path

from setuptools import setup

for name in ("cost_models", "search_policies", "workloads"):
    if not (Path(__file__).parent / "harl" / name / "__init__.py").is_file():
        raise SystemExit(
            f"harl/{name} must be a symbolic link to ../{name}, and a ZIP download loses those. "
            "Install from a git clone (on Windows, with core.symlinks=true) or from a wheel."
        )

setup()
