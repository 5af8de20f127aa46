"""The one exception that ends a run with a message instead of a traceback."""


class UserError(Exception):
    """Something that the user can put right. The message names the cause and the fix."""
