"""How large one record may be. Past these, a reader refuses before it has used the memory."""

RECORD_CHARACTERS = 64 << 20
RECORD_BYTES = 256 << 20
NESTING = 100
PIXELS = 150_000_000
COLUMNS = 100_000
WORKBOOK_BYTES = 2 << 30

TOO_LONG = f"longer than the limit of {RECORD_CHARACTERS:,} characters"
TOO_LARGE = f"the limit of {RECORD_BYTES >> 20} MiB"
TOO_DEEP = f"nested deeper than the limit of {NESTING} levels"
TOO_WIDE = f"more than the limit of {COLUMNS:,} columns"
