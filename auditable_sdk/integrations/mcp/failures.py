"""What a tool raised."""


def cause_of(error: BaseException | None) -> BaseException | None:
    """What the tool raised, from inside the SDK's own wrapper and any task group's."""
    if error and type(error).__module__.startswith("mcp.") and str(error).startswith("Error executing tool"):
        error = error.__cause__ or error
    while isinstance(error, BaseExceptionGroup) and len(error.exceptions) == 1:
        error = error.exceptions[0]
    return error
