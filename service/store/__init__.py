"""Records in SQL, and files under their hash."""
