class RecipeError(ValueError):
    """Something that the user can correct. The command line shows the message alone, without a traceback."""
