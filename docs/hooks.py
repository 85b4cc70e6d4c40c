"""The parts of the site that MkDocs generates from the README, the changelog and the source."""

import argparse
import importlib
import re
from pathlib import Path
from typing import Any
from unittest.mock import patch

import griffe
from mkdocs.config.defaults import MkDocsConfig
from mkdocs.structure.files import File, Files

from hgru_gym import _LAZY
from lightning_modules.cli import COMMANDS

ROOT = Path(__file__).parents[1]
INCLUDED = {"README.md": "index.md", "CHANGELOG.md": "changelog.md"}
COMMANDS_MARKER = "<!-- The site lists each command's flags here. -->"
# A group of dotted flags gets one row, as its members are described elsewhere.
GROUPS = {
    "--data": "[How the log is read, filtered and split](settings.md#data).",
    "--model": "[The model and its training](settings.md#model).",
    "--agent": "[The agent](settings.md#agent), and [its env](settings.md#env) as `--agent.env.*`.",
    "--thesis": "[The settings](settings.md#agent) of the thesis's agents.",
}
LIGHTNING_GROUPS = {
    "--data": "The arguments of [`RunDataModule`](lightning.md#data).",
    "--model": "`--model` names [a module](lightning.md#modules), and these are its arguments.",
    "--trainer": "The arguments of Lightning's `Trainer`.",
}


class Reference(griffe.Extension):
    """Completes what griffe learns from reading the source without running it."""

    def on_attribute_instance(self, *, attr: griffe.Attribute, **_: Any) -> None:
        """Spell out a setting's choices where its type is an alias of a `Literal`."""
        name, bar, rest = str(attr.annotation).partition(" | ")
        alias = attr.module.members.get(name)
        if isinstance(alias, griffe.Attribute) and str(alias.value).startswith("Literal["):
            attr.annotation = f"{alias.value}{bar}{rest}"

    def on_module_members(self, *, mod: griffe.Module, **_: Any) -> None:
        """Add the names that `hgru_gym` exports lazily."""
        if mod.path == "hgru_gym":
            for name, module in _LAZY.items():
                mod.set_member(name, griffe.Alias(name, f"{module}.{name}"))


def on_files(files: Files, config: MkDocsConfig) -> Files:
    """Add the README and the changelog, with their links made relative to `docs/`."""
    for source, page in INCLUDED.items():
        text = (ROOT / source).read_text(encoding="utf-8").replace("](docs/", "](")
        text = re.sub(r'\b(src|href)="docs/', r'\1="', text)
        for name, included in INCLUDED.items():
            text = text.replace(f"]({name}", f"]({included}")
        files.append(File.generated(config, page, content=text))
    return files


def on_page_markdown(markdown: str, **_: Any) -> str:
    """Fill in the reference of the commands."""
    if COMMANDS_MARKER not in markdown:
        return markdown
    return markdown.replace(COMMANDS_MARKER, "\n\n".join(map(command_section, COMMANDS)))


def parser_of(command: str) -> argparse.ArgumentParser:
    """Return the parser that answers `hgru COMMAND --help`."""
    module = importlib.import_module(f"lightning_modules.cli.{COMMANDS[command][0]}")
    with patch.object(argparse.ArgumentParser, "print_help", autospec=True) as print_help:
        try:
            module.main(command, ["--help"])
        except SystemExit:
            return print_help.call_args.args[0]
    raise RuntimeError(f"hgru {command} has no --help.")


def command_section(command: str) -> str:
    """Return a command's heading, summary and table of arguments, as Markdown."""
    module, summary = COMMANDS[command]
    groups = LIGHTNING_GROUPS if module == "lightning_cli" else GROUPS
    rows = {}
    for action in parser_of(command)._actions:
        flag = max(action.option_strings, key=len, default=action.dest.upper())
        if (group := flag.partition(".")[0]) in groups:
            rows[f"{group}.*"] = groups[group]
        elif flag != "--help" and not flag.endswith("+") and action.help != argparse.SUPPRESS:
            rows[flag] = describe(action)
    table = "\n".join(f"| `{flag}` | {text} |" for flag, text in rows.items())
    return f"## `hgru {command}`\n\n{summary}\n\n| Argument | Meaning |\n| --- | --- |\n{table}"


def describe(action: argparse.Action) -> str:
    """Return an argument's help, choices and default, on one line."""
    parts = (action.help or "").split()
    if action.choices:
        parts.append(f"One of {', '.join(f'`{choice}`' for choice in action.choices)}.")
    default = list(action.default) if isinstance(action.default, tuple) else action.default
    # The token's default comes from the environment, and must never reach the site.
    is_shown = action.dest != "token" and default is not False
    if is_shown and default not in (None, [], argparse.SUPPRESS):
        parts.append(f"Default: `{default}`.")
    return " ".join(parts)
