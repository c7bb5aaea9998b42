class RecipeError(ValueError):
    """Something that the user can mend. The command line shows the message alone, without a traceback."""
