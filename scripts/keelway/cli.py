"""rpc.py's own options, and its ways of taking commands: one, a script, a batch or a coprocess."""

import argparse
import importlib
import json
import shlex
import signal
import sys
from collections.abc import Iterator
from typing import Any

from . import config, config_file, methods
from .client import (
    ADDRESS_RULE,
    DEFAULT_PORT,
    DEFAULT_TIMEOUT_S,
    Client,
    ClosedError,
    CommandError,
    DryRunClient,
    Json,
    RpcError,
)
from .methods import PROGRAM

EXIT_FAILURE = 1
EXIT_USAGE = 2


class UsageError(CommandError):
    def __init__(self, message: str) -> None:
        super().__init__(f"{PROGRAM}: error: {message}")


class _Parser(argparse.ArgumentParser):
    def format_help(self) -> str:
        summaries = {method["name"]: method.get("help", "") for method in methods.described()}
        rows = sorted((summaries | config.COMMANDS).items())
        listing = "".join(f"  {name:<34} {summary}\n" for name, summary in rows)
        listing += "\nThe methods of a target's plugins work too; rpc_get_methods lists them.\n"
        return f"{super().format_help()}\nmethods (METHOD -h tells more):\n{listing}"


def seconds(text: str) -> float:
    if not 0 < float(text) < 1e9:
        raise ValueError(text)
    return float(text)


def make_parser() -> argparse.ArgumentParser:
    parser = _Parser(
        PROGRAM,
        usage="%(prog)s [options] METHOD [its arguments]\n       %(prog)s [options] < SCRIPT",
        description="Configures a running nvmf_tgt.",
    )
    add = parser.add_argument
    add("-s", dest="address", help=f"socket or IP address ({ADDRESS_RULE})")
    add("-p", dest="port", type=int, default=DEFAULT_PORT, help="TCP port (%(default)s)")
    add("-t", dest="timeout", type=seconds, default=DEFAULT_TIMEOUT_S, help="seconds (%(default)s)")
    add("-r", dest="retries", type=int, default=0, help="further tries to connect, 0.2 s apart")
    add("-v", dest="verbose", action="store_const", const="INFO", help="show the traffic")
    add("--verbose", type=str.upper, choices=["DEBUG", "INFO", "ERROR"], help="INFO is -v")
    add("--dry-run", "--dry_run", action="store_true", help="print requests and send nothing")
    add("--server", action="store_true", help="run each line of input, then print **STATUS=0 or 1")
    add("-b", "--batch-mode", action="store_true", help="send the script as one JSON-RPC batch")
    add("--plugin", action="append", help="a Python module with spdk_rpc_plugin_initialize()")
    add("--go-client", action="store_true", help="accepted and ignored")
    add("command", nargs=argparse.REMAINDER, help=argparse.SUPPRESS)
    return parser


def command_parsers() -> dict[str, argparse.ArgumentParser]:
    """Every command that is known without a target, for the manual and for completion."""
    parsers = {method["name"]: methods.make_parser(method) for method in methods.described()}
    return dict(sorted((parsers | {n: config.make_parser(n) for n in config.COMMANDS}).items()))


def _make_client(options: argparse.Namespace) -> Client:
    if options.dry_run:
        return DryRunClient()
    trace = options.verbose in ("DEBUG", "INFO")
    return Client(
        options.address,
        port=options.port,
        timeout_s=options.timeout,
        retries=options.retries,
        trace=trace,
    )


def _describe(client: Client, name: str) -> Json:
    method = methods.find(name) or (
        "" if isinstance(client, DryRunClient) else methods.ask_target(client, name)
    )
    if isinstance(method, str):
        import difflib  # Here, because every start would pay for it.

        known = [*(method["name"] for method in methods.described()), *config.COMMANDS]
        close = difflib.get_close_matches(name, known, n=1, cutoff=0.8)
        remedy = f"did you mean {close[0]}?" if close else f"{PROGRAM} -h lists them"
        message = f"there is no method {name!r}; {remedy}"
        raise UsageError(message + (f"\nThe target says: {method}" if method else ""))
    if name != method["name"]:
        print(f"{name} is deprecated, use {method['name']} instead.", file=sys.stderr)
    return method


def _print_result(result: Any, output: str) -> None:
    if output == "list":
        print(shlex.join(map(str, result)))
    elif output == "string" and isinstance(result, str):
        print(result)
    elif output != "nothing":
        print(json.dumps(result, indent=2))


def _run_plugin(client: Client, modules: list[str], words: list[str]) -> bool:
    """False if no plugin has the command."""
    parser = argparse.ArgumentParser(PROGRAM)
    commands = parser.add_subparsers()
    for module in modules:
        try:
            initialize = importlib.import_module(module).spdk_rpc_plugin_initialize
        except (ImportError, AttributeError) as error:
            raise UsageError(f"--plugin {module}: {error}") from None
        initialize(commands)
    if words[0] not in commands.choices:
        return False
    args = parser.parse_args(words, argparse.Namespace(client=client))
    args.func(args)
    return True


def _run_command(client: Client, options: argparse.Namespace) -> None:
    name, *words = options.command
    if options.plugin and _run_plugin(client, options.plugin, options.command):
        return
    if name in config.COMMANDS:
        if options.dry_run and name.startswith("load"):
            raise UsageError(f"{name} has to ask the target; leave out --dry-run")
        config.run(client, name, config.make_parser(name).parse_args(map(methods.hyphenate, words)))
        return
    method = _describe(client, name)
    try:
        result = client.call(method["name"], methods.parse(method, words))
    except ClosedError:
        if method["name"] != "spdk_kill_instance":
            raise
    else:
        if not options.dry_run:
            _print_result(result, method["output"])


def _script_lines() -> Iterator[str]:
    for line in sys.stdin:
        if (text := line.removeprefix("\ufeff").strip()) and not text.startswith("#"):
            yield text


def _parse_line(line: str, options: argparse.Namespace) -> argparse.Namespace:
    """A line's own options override those of the command line."""
    # Pasted from a document, it would become part of a name.
    if any(config_file.CURLY_QUOTE.match(word) for word in line.replace("=", " ").split()):
        raise UsageError(f'curly quote; use a straight one ("): {line}')
    try:
        words = shlex.split(line)
    except ValueError as error:
        raise UsageError(f"{error}: {line}") from None
    parsed = make_parser().parse_args(words, argparse.Namespace(**vars(options)))
    if not parsed.command:
        raise UsageError(f"this line names no method: {line}")
    return parsed


def _run_script(client: Client, options: argparse.Namespace) -> None:
    lines = []
    for line in _script_lines():
        lines.append(line)
        try:
            _run_command(client, _parse_shared_line(line, options))
        except (CommandError, SystemExit) as error:
            if not isinstance(error, SystemExit) or error.code:
                print("Exception:\n" + "\n".join(lines) + " <<<")
                raise


def _parse_shared_line(line: str, options: argparse.Namespace) -> argparse.Namespace:
    """A script has one connection, so a line that asks for another must not run on this one."""
    parsed = _parse_line(line, options)
    if any(
        getattr(parsed, name) != getattr(options, name) for name in ("address", "port", "dry_run")
    ):
        raise UsageError(f"give -s, -p and --dry-run to {PROGRAM} itself: {line}")
    return parsed


def _run_batch(client: Client, options: argparse.Namespace) -> int:
    calls = []
    for line in _script_lines():
        name, *words = _parse_shared_line(line, options).command
        if name in config.COMMANDS:
            raise UsageError(f"{name} cannot be part of a batch; leave out -b")
        method = _describe(client, name)
        calls.append((method["name"], methods.parse(method, words)))
    results = client.call_batch(calls)
    for result in results:
        print(result if isinstance(result, RpcError) else json.dumps(result, indent=2))
    return EXIT_FAILURE if any(isinstance(result, RpcError) for result in results) else 0


def _report(error: CommandError) -> int:
    print(error, file=sys.stdout if isinstance(error, RpcError) else sys.stderr)
    return EXIT_USAGE if isinstance(error, UsageError) else EXIT_FAILURE


def _serve(options: argparse.Namespace) -> None:
    for line in sys.stdin:
        failed = False
        try:
            parsed = _parse_line(line, options)
            with _make_client(parsed) as client:
                _run_command(client, parsed)
        except CommandError as error:
            failed = bool(_report(error))
        except SystemExit as ending:
            failed = bool(ending.code)
        print(f"**STATUS={int(failed)}", flush=True)


def _run(parser: argparse.ArgumentParser, options: argparse.Namespace) -> int:
    with _make_client(options) as client:
        if options.command:
            _run_command(client, options)
        elif options.server:
            _serve(options)
        elif sys.stdin.isatty():
            parser.print_help()
            return EXIT_FAILURE
        elif options.batch_mode:
            return _run_batch(client, options)
        else:
            _run_script(client, options)
    return 0


def main(argv: list[str]) -> int:
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    parser = make_parser()
    try:
        status = _run(parser, parser.parse_args(argv))
        sys.stdout.flush()
    except CommandError as error:
        return _report(error)
    except BrokenPipeError:
        # Our reader, such as head, has had enough.
        signal.signal(signal.SIGPIPE, signal.SIG_DFL)
        signal.raise_signal(signal.SIGPIPE)
        return EXIT_FAILURE
    return status
