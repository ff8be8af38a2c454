"""The programs that make the models and coefficients which HARL ships."""
