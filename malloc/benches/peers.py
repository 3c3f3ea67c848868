"""What the benchmarks share: the allocators to preload, and Markdown tables."""

import argparse, os, pathlib, subprocess

PACKAGE = pathlib.Path(__file__).resolve().parent.parent


def peer(text):
    name, _, file = text.partition("=")
    if not os.path.isfile(file):
        raise argparse.ArgumentTypeError("expected NAME=FILE, where FILE is a shared library")
    return name, os.path.abspath(file)


def parse(parser):
    """Builds our library. Returns the options, and the names and files of it, the peers and glibc."""
    parser.add_argument("--peer", type=peer, action="append", default=[], metavar="NAME=FILE", help="the first is the baseline")
    options = parser.parse_args()
    build = ["cargo", "build", "--release", "--message-format=json-render-diagnostics"]
    built = subprocess.run(build, cwd=PACKAGE, check=True, stdout=subprocess.PIPE, text=True).stdout
    ours = next(text for text in built.split('"') if text.endswith("/libmegablock_malloc.so"))
    # A program may be linked to an allocator, as Debian's Redis is. So glibc is preloaded too.
    return options, *zip(("megablock", ours), *options.peer, ("glibc", "libc.so.6"))


def print_row(*cells):
    print("|", " | ".join(cells), "|")


def print_table(title, names, rows):
    print()
    print_row(title, *names)
    print_row("---", *["--:"] * len(names))
    for label, row in rows.items():
        print_row(label, *(f"{figure:.{int(figure < 100)}f}" for figure in row))
