"""What an attacker may do to a row: its moves, bounds on their outcomes, and the search for the worst."""
