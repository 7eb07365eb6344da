"""What a parser accepts. argparse has no public way to ask, so only this file looks inside."""

import argparse

Parser = argparse.ArgumentParser


def arguments(parser: Parser) -> list[argparse.Action]:
    """The options and operands that its help shows."""
    return [
        action
        for action in parser._actions
        if action.help != argparse.SUPPRESS and not isinstance(action, argparse._SubParsersAction)
    ]


def commands(parser: Parser) -> dict[str, Parser]:
    found: dict[str, Parser] = {}
    for action in parser._actions:
        if isinstance(action, argparse._SubParsersAction):
            found |= action.choices
            for listed in action._choices_actions:
                command = found[listed.dest]
                command.description = command.description or listed.help
    return found


def walk(name: str, parser: Parser) -> dict[str, Parser]:
    """The parser and all below it, by the words that lead to each."""
    found = {name: parser}
    for word, command in commands(parser).items():
        found |= walk(f"{name} {word}", command)
    return found


def operand(action: argparse.Action) -> str:
    """The name of its value; empty for a switch."""
    if action.nargs == 0:
        return ""
    if action.choices:
        return "|".join(map(str, action.choices))
    return str(action.metavar or action.dest.upper())


def meaning(action: argparse.Action) -> str:
    return (action.help or "") % vars(action)
