"""The dashboard: static pages that draw what the public REST API returns."""
