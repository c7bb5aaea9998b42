"""What all recipes share."""

import lightning_hpu  # noqa: F401  it registers the card
