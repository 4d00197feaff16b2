"""The types of the Rust module, whose source is in ../src."""

__version__: str

# The command

def main(interpreter: str, launch: list[str], args: list[str]) -> int: ...

# The check of an export

# The client

# Evaluation and statistics

# The admin API
