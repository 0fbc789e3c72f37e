"""`attn-qa wheelhouse`: gather the wheels that a machine with no network needs."""

import argparse
import os
import re
from dataclasses import replace
from pathlib import Path

from packaging.specifiers import SpecifierSet

from attn_qa import files
from attn_qa.ci.github import own_wheel
from attn_qa.envs.variants import chosen_variant, each_variant
from attn_qa.envs.wheelhouse.gathering import Wheelhouse
from attn_qa.errors import QaError
from attn_qa.matrix import load


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "folder", nargs="?", type=Path, metavar="DIR", help="default: ATTN_QA_WHEELHOUSE, or ./wheelhouse"
    )
    parser.add_argument(
        "-e",
        "--environment",
        action="append",
        default=[],
        metavar="NAME",
        help="may be repeated; default: all",
    )
    parser.add_argument("--python", type=python_version, metavar="3.X", help="the other machine's Python")
    parser.add_argument("--image", action="store_true", help="leave out what ATTN_QA_TORCH=image borrows")
    parser.add_argument("--tools", action="store_true", help="add attn-qa, nox and uv, for pip --no-index")
    parser.add_argument("--no-external", action="store_true", help="neither build nor download FA2 and FA3")
    own = parser.add_argument_group("adding your own build of an external package, and nothing else")
    own.add_argument("--adopt", type=Path, metavar="WHEEL")
    own.add_argument("--origin", metavar="TEXT", help="where it came from, such as a commit")
    own.add_argument("--torch", type=torch_versions, help='such as 2.11.0 or ">=2.9"; default: the lock\'s')
    own.add_argument("--architectures", type=architectures, default=(), metavar="80,90")
    own.add_argument(
        "--lacks", type=words, default=(), metavar="FEATURE,...", help="what the build leaves out"
    )
    own.add_argument("--complete", action="store_true", help="it leaves out nothing")


def run(args: argparse.Namespace) -> int:
    matrix = load(args.matrix)
    wanted = list(each_variant(matrix, args.environment, chosen_variant()))
    if args.adopt and not args.origin:
        raise QaError("--adopt needs --origin: every result will say where the wheel came from")
    if not args.adopt and (args.origin or args.torch or args.architectures or args.lacks or args.complete):
        raise QaError(
            "--origin, --torch, --architectures, --lacks and --complete describe a wheel: add --adopt"
        )
    folder = Path(args.folder or os.environ.get("ATTN_QA_WHEELHOUSE") or matrix.root / "wheelhouse")
    folder = folder.expanduser().absolute()
    folder.mkdir(parents=True, exist_ok=True)
    wheelhouse = Wheelhouse(matrix, folder, args.python, args.image)
    if args.adopt:
        adopted = wheelhouse.adopt(
            args.adopt,
            origin=args.origin,
            torch=args.torch,
            architectures=args.architectures,
            lacks=args.lacks,
            complete=args.complete,
        )
        state = f"cut down: it lacks {', '.join(adopted.lacks)}" if adopted.cut_down else "complete"
        print(f"Adopted {adopted.name} {adopted.version} into {folder}, {state}.")
        return 0
    for at_variant, name in wanted:
        if not matrix.environments[name].existing:
            replace(wheelhouse, matrix=at_variant).add_environment(name, externals=not args.no_external)
    if args.tools:
        wheelhouse.add_tools()
        files.write(folder / Path(own_wheel.place()).name, own_wheel.content(), own_wheel.KIND)
    held = [file for file in folder.rglob("*") if file.is_file()]
    print(f"{folder} holds {len(held)} files, {sum(file.stat().st_size for file in held) / 2**20:.1f} MiB.")
    return 0


# argparse names these functions when they refuse a value.
def python_version(text: str) -> str:
    if not re.fullmatch(r"3\.\d+(\.\d+)?", text):
        raise ValueError(text)
    return text


def torch_versions(text: str) -> str:
    return str(SpecifierSet(f"=={text}" if text[:1].isdigit() else text))


def words(text: str) -> tuple[str, ...]:
    return tuple(word.strip() for word in text.split(",") if word.strip())


def architectures(text: str) -> tuple[int, ...]:
    return tuple(int(word.lower().removeprefix("sm").replace(".", "")) for word in words(text))
