"""MkDocs hooks: the site is laid out as the repository is, so that one link works in both, and has each `--help`."""

from pathlib import Path

import click
from mkdocs.structure.files import File, Files

from duly.cli import main

ROOT = Path(__file__).parents[1]
PUBLISHED = ("*.md", "LICENSE", "docs/**/*.md", "docs/images/*", "docs/site.css", "examples/**/*.*")


def on_files(files, config):
    theme = [file for file in files if file.src_dir != config.docs_dir]
    paths = [path for pattern in PUBLISHED for path in ROOT.glob(pattern) if "__pycache__" not in path.parts]
    included = [
        File(str(path.relative_to(ROOT)), str(ROOT), config.site_dir, config.use_directory_urls) for path in paths
    ]
    return Files([*theme, *included])


def on_page_markdown(markdown, page, **_):
    if page.file.src_uri != "docs/reference/commands.md":
        return markdown
    root = click.Context(main, info_name="duly", terminal_width=80, **main.context_settings)
    return "\n".join([markdown, *render_help_sections(root)])


def render_help_sections(context):
    yield f"## {context.command_path}\n\n```text\n{context.get_help()}\n```\n"
    if isinstance(context.command, click.Group):
        for name in context.command.list_commands(context):
            command = context.command.get_command(context, name)
            yield from render_help_sections(click.Context(command, context, info_name=name))
