"""Every formula, declared once and traced by every back end."""
