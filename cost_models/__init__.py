"""Ranking schedules without running them: features, a hardware prior, and XGBoost on top."""
