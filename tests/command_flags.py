"""Checks that the flags in a message exist on the command that prints it."""

import re

from capcli.cli.app import get_command_flags

FLAG_PATTERN = re.compile(r"(?<![\w-])--[a-z][a-z-]*[a-z]")
# A sentence may advise a flag of another command if it names that command.
OTHER_COMMAND_PATTERNS = {
    ("train",): r"\b[Tt]rain(ed)?\b",
    ("preprocess", "custom"): r"\b[Pp]reprocess\b",
    **{(name,): f"capcli {name}" for name in ("caption", "ask", "evaluate", "compare", "info")},
}


def find_unknown_flags(message, arguments):
    """Return the flags in `message` that the command line `arguments` does not accept."""
    unknown_flags = set()
    for sentence in re.split(r"(?<=\.) (?=[A-Z-])", message):
        flags = set(FLAG_PATTERN.findall(sentence)) - {"--help"}
        commands = [
            command
            for command, pattern in OTHER_COMMAND_PATTERNS.items()
            if re.search(pattern, sentence)
        ]
        for command in (arguments, *commands) if flags else ():
            flags -= get_command_flags(command)
        unknown_flags |= flags
    return unknown_flags
