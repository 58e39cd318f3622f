"""From pairs to planes and frequencies."""
