"""What happens to an action after its call: sweeps, compensations, reviews and replays."""
