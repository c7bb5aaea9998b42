"""What knows the card, and no Trainer."""
