"""What one BUILD file may use, with all that it loads."""

MAX_SECONDS = 5
MAX_LOAD_DEPTH = 50
MAX_FILE_BYTES = 16 << 20
MAX_DECLARED_BYTES = 32 << 20
MAX_RULES = 50_000
MAX_QUOTED = 2000  # Characters of a cause, or of source, in an error.
TOO_SLOW = f"evaluation took more than {MAX_SECONDS} seconds. Look for a loop that runs too long."
