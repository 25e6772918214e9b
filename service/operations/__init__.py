"""What can be done with runs, lowerings, checks and served models. Nothing here knows HTTP."""
