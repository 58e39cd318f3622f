"""What every layer shares. Nothing here knows of models or distributions."""
