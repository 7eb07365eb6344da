"""Completion for bash, made from the parsers."""

import shlex

from . import cli, parsers
from .parsers import Parser

# Each table is keyed by a command's words. `values` has those and an option that takes a value.
SCRIPT = """\
# Completion for keelway and keelway-rpc. `keelway completion` prints this file.
declare -gA _keelway_commands=(
%(commands)s
)
declare -gA _keelway_options=(
%(options)s
)
declare -gA _keelway_values=(
%(values)s
)

_keelway_complete() {
	local command=$1 option='' word words typed=${COMP_WORDS[COMP_CWORD]}
	for word in "${COMP_WORDS[@]:1:COMP_CWORD-1}"; do
		if [[ $word == = ]]; then
			continue
		elif [[ $option ]]; then
			option=''
		elif [[ ${_keelway_values["$command $word"]+set} ]]; then
			option=$word
		elif [[ ${_keelway_options["$command $word"]+set} ]]; then
			command+=" $word"
		fi
	done
	[[ $typed != = ]] || typed=''
	if [[ $option ]]; then
		words=${_keelway_values["$command $option"]}
	elif [[ $typed == -* ]]; then
		words=${_keelway_options[$command]}
	else
		words=${_keelway_commands[$command]-}
	fi
	mapfile -t COMPREPLY < <(compgen -W "$words" -- "$typed")
}
_keelway() { _keelway_complete keelway; }
_keelway_rpc() { _keelway_complete keelway-rpc; }
complete -o default -F _keelway keelway keelway.py
complete -o default -F _keelway_rpc keelway-rpc rpc.py
"""


def rpc_parsers() -> dict[str, Parser]:
    found = {f"keelway-rpc {name}": parser for name, parser in cli.command_parsers().items()}
    return {"keelway-rpc": cli.make_parser()} | found


def _rows(table: dict[str, list[str]]) -> str:
    return "\n".join(
        f"\t[{shlex.quote(key)}]={shlex.quote(' '.join(words))}" for key, words in table.items()
    )


def bash(tool: Parser) -> str:
    commands: dict[str, list[str]] = {}
    options: dict[str, list[str]] = {}
    values: dict[str, list[str]] = {}
    for command, parser in (parsers.walk("keelway", tool) | rpc_parsers()).items():
        parent, _, word = command.rpartition(" ")
        if parent:
            commands.setdefault(parent, []).append(word)
        options[command] = []
        for action in parsers.arguments(parser):
            options[command] += action.option_strings
            for flag in action.option_strings if action.nargs != 0 else ():
                values[f"{command} {flag}"] = [str(each) for each in action.choices or ()]
    return SCRIPT % {
        "commands": _rows(commands),
        "options": _rows(options),
        "values": _rows(values),
    }
