"""All that knows the card. It knows no Trainer and no Fabric."""
