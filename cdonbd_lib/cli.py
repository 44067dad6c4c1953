"""The command-line interface. Each command imports its dependencies when it runs, so that --help is fast."""

import atexit
import gc
import json
import re
import shlex
import signal
import sys
from argparse import ArgumentParser, ArgumentTypeError, Namespace
from collections.abc import Callable, Iterable, Sequence
from io import TextIOWrapper
from pathlib import Path
from typing import Any

import cdonbd_lib
from cdonbd_lib._utils.errors import CdonbdError
from cdonbd_lib._utils.interrupts import handle_interrupts
from cdonbd_lib.app.io.options import LAYOUTS, VALUES
from cdonbd_lib.app.preprocess import command as preprocess
from cdonbd_lib.datasets.manifest import (
    ABIDE_COHORTS,
    COHORT_GROUPS,
    COHORTS,
    DEFAULT_COHORTS,
    IMAGE_COHORTS,
    expand_cohort_names,
    read_manifest,
)

ENVIRONMENT_HELP = (
    "CDONBD_DATA: directory for downloads and the cache. CDONBD_CACHE_MB: size limit of the cache. "
    "CDONBD_MIRROR: directory that is searched before the network."
)
LIST_OPTION: dict[str, Any] = {"nargs": "+", "action": "extend", "default": []}


def _get_options(arguments: Namespace) -> dict[str, Any]:
    return {name: value for name, value in vars(arguments).items() if name not in ("run", "command", "argv")}


def _run_library_function(arguments: Namespace) -> None:
    """Call the public function that has the command's name, and print its result."""
    options = _get_options(arguments)
    if "settings" in options:
        from cdonbd_lib.model.settings import parse_settings

        options["settings"] = parse_settings(options["settings"])
    result = getattr(cdonbd_lib, arguments.command)(**options)
    print(_format_options_as_flags(str(result), options))


def _run_analyze(arguments: Namespace) -> None:
    """Check the table and the options before the analysis is imported, which takes seconds, and then run it."""
    from cdonbd_lib.app.questions import collect_analysis_questions
    from cdonbd_lib.model.settings import parse_settings

    questions = collect_analysis_questions(_get_options(arguments) | {"settings": None})
    with questions.collect():
        parse_settings(arguments.settings)
    questions.raise_if_any()
    _run_library_function(arguments)


def _run_validate(arguments: Namespace) -> None:
    """Check the model, the table and the options before the validation is imported, and then run it."""
    from cdonbd_lib.app.questions import collect_validation_questions

    collect_validation_questions(_get_options(arguments)).raise_if_any()
    _run_library_function(arguments)


def _run_predict(arguments: Namespace) -> None:
    """Print the scores to stdout as CSV, and the notes to stderr."""
    from cdonbd_lib.report.tables import to_csv

    scores, notes = cdonbd_lib.predict(**_get_options(arguments))
    print(to_csv(scores), end="")
    _print_to_stderr("\n".join(notes), arguments)


def _run_fetch(arguments: Namespace) -> int:
    """Fetch each cohort, and return the exit status: 1 if any failed."""
    from cdonbd_lib.app.preprocess.image_cohorts import build_cohort
    from cdonbd_lib.datasets.abide import describe_download

    def get_confirmation(message: str) -> bool:
        print(message)
        if arguments.yes:
            return True
        if not sys.stdin.isatty():
            raise CdonbdError("Pass --yes to confirm this download without a prompt.")
        return input("Continue? [y/N] ").strip().lower() in ("y", "yes")

    exit_status = 0
    for name in expand_cohort_names(arguments.cohorts) or DEFAULT_COHORTS:
        try:
            if name in IMAGE_COHORTS:
                build_cohort(name, arguments.jobs, get_confirmation)
            elif name in ABIDE_COHORTS and (notice := describe_download(name)) and not get_confirmation(notice):
                raise CdonbdError("The download was declined.")
            print(f"{name}: {len(cdonbd_lib.load_cohort(name).participants)} subjects. {read_manifest(name).licence}")
        except CdonbdError as error:
            _print_to_stderr(f"{name}: {error}", arguments)
            exit_status = 1
    return exit_status


def _create_integer_parser(minimum: int, maximum: int) -> Callable[[str], int]:
    """Return an argparse type for integers from `minimum` to `maximum`. A `minimum` of -1 (all cores) excludes 0."""

    def parse_integer(text: str) -> int:
        if text.removeprefix("-").isdecimal():
            value = int(text)
            if minimum <= value <= maximum and (value or minimum >= 0):
                return value
        raise ArgumentTypeError(f"must be an integer from {abs(minimum)} to {maximum}, got '{text}'")

    return parse_integer


def _parse_cohort_name(text: str) -> str:
    if (name := text.lower()) not in (choices := [*COHORTS, *COHORT_GROUPS]):
        raise ArgumentTypeError(f"unknown cohort '{text}'; choose from {', '.join(choices)}")
    return name


def _require_nonempty(text: str) -> str:
    if not text:
        raise ArgumentTypeError("must not be empty")
    return text


def _add_worker_options(parser: ArgumentParser) -> None:
    add = parser.add_mutually_exclusive_group().add_argument
    add("--jobs", type=_create_integer_parser(-1, 1024), default=-1, metavar="N", help="number of cores (default: all)")
    add("--scheduler", dest="jobs", metavar="ADDRESS", help="use a dask.distributed cluster")


def _add_seed_and_worker_options(parser: ArgumentParser) -> None:
    parser.add_argument(
        "--seed", type=_create_integer_parser(0, 10**9), default=0, metavar="N", help="random seed (default: 0)"
    )
    _add_worker_options(parser)


def _add_run_options(parser: ArgumentParser) -> None:
    add = parser.add_argument
    add("--set", dest="settings", metavar="NAME=VALUE", help="CDON-BD settings, such as hidden=20 q=0.5", **LIST_OPTION)
    add("--quick", action="store_true", help="exploratory run: one repeat of the folds, few permutations")
    _add_seed_and_worker_options(parser)


def _add_load_options(parser: ArgumentParser) -> None:
    add = parser.add_argument
    add("--files", default="", metavar="PATTERN", help="for a table with no file column, such as 'series/*{id}.npy'")
    add("--id-column", default="", metavar="NAME", help="header of the subject id column, if it is not detected")
    add("--group-column", default="", metavar="NAME", help="header of the group column, if it is not detected")
    add("--features", metavar="TABLE", help="a second modality: a row of measures per subject", **LIST_OPTION)
    add("--variable", metavar="NAME", help="the array to read from a .mat, .npz or .h5 with several", **LIST_OPTION)
    add("--atlas", default="", metavar="NAME", help="aal90, power264, a list of region names or a label image")
    add("--layout", choices=LAYOUTS, default="auto", help="orientation of the time series, if it is ambiguous")
    add("--values", choices=VALUES, default="auto", help="time series, correlations or Fisher z, if it is ambiguous")
    add("--exclude-bad", action="store_true", help="exclude invalid scans, and list them")
    add("--exclude-incomplete", action="store_true", help="exclude scans that lack a region, and keep the region")


def _add_study_options(parser: ArgumentParser, groups_help: str) -> None:
    add = parser.add_argument
    add(
        "table",
        type=_require_nonempty,
        metavar="TABLE_OR_COHORT",
        help="a CSV, TSV or xlsx table, a public cohort's name, or a pattern such as 'scans/{group}/{id}.npy'",
    )
    add("--out", type=Path, required=True, metavar="DIR", help="output directory of the report")
    add("--groups", metavar="GROUP", help=groups_help, **LIST_OPTION)
    add("--positive", default="", metavar="GROUP", help="the positive class, to which sensitivity refers")
    add(
        "--covariates",
        nargs="+",
        action="extend",
        metavar="NAME",
        help="columns to adjust for, or none (default: age, sex, head motion, site, volumes and TR)",
    )
    _add_load_options(parser)


def _add_model_argument(parser: ArgumentParser) -> None:
    parser.add_argument("model", type=Path, metavar="MODEL", help="a file from the models directory of an analysis")


def _build_parser() -> ArgumentParser:
    root_parser = ArgumentParser("cdonbd", description="The companion to CDON-BD.", epilog=ENVIRONMENT_HELP)
    subparsers = root_parser.add_subparsers(dest="command", required=True, metavar="COMMAND")

    def add_command(
        name: str, summary: str, run: Callable[[Namespace], int | None] = _run_library_function
    ) -> ArgumentParser:
        parser = subparsers.add_parser(name, help=summary, description=summary, epilog=ENVIRONMENT_HELP)
        parser.set_defaults(run=run)
        return parser

    cohort_help = f"any of {', '.join(COHORTS)}, or abide for its four atlases (default: {', '.join(DEFAULT_COHORTS)})"
    parser = add_command("reproduce", "Regenerate the paper's tables and figures as a report.")
    parser.add_argument(
        "--cohort",
        dest="cohorts",
        action="append",
        default=[],
        type=_parse_cohort_name,
        metavar="NAME",
        help=cohort_help,
    )
    parser.add_argument(
        "--out", type=Path, default="reports/latest", metavar="DIR", help="output directory (default: %(default)s)"
    )
    _add_run_options(parser)

    parser = add_command("fetch", "Download cohorts, and build those that are distributed as images.", _run_fetch)
    parser.add_argument("cohorts", nargs="*", type=_parse_cohort_name, metavar="COHORT", help=cohort_help)
    parser.add_argument("--yes", action="store_true", help="do not prompt before a large download")
    _add_worker_options(parser)

    parser = add_command("analyze", "Evaluate a cohort, leak-free and adjusted for its covariates.", _run_analyze)
    _add_study_options(parser, "groups to compare; SZ=strict+schizoaffective merges two (default: all)")
    parser.add_argument("--leave-site-out", action="store_true", help="use leave-one-site-out cross-validation")
    parser.add_argument(
        "--permutations",
        type=_create_integer_parser(1, 100_000),
        metavar="N",
        help="label permutations per test of a classifier (default: 199, or 40 per pair of groups)",
    )
    _add_run_options(parser)

    parser = add_command("validate", "Test a saved model on an external cohort.", _run_validate)
    _add_model_argument(parser)
    _add_study_options(parser, "map the model's classes to the cohort's groups, such as SZ=patient HC=control")
    parser.add_argument(
        "--training",
        default="",
        metavar="TABLE",
        help="the model's training cohort or its analysis directory, if it is not found automatically",
    )
    parser.add_argument(
        "--independent-ids",
        action="store_true",
        help="accept subject or family ids that are in both cohorts, because they were assigned independently",
    )
    _add_seed_and_worker_options(parser)

    parser = add_command(
        "predict", "Score new scans with a saved model. For research, not for diagnosis.", _run_predict
    )
    _add_model_argument(parser)
    parser.add_argument("scans", nargs="+", metavar="FILE", help="time series or connectomes, or one table of them")
    _add_load_options(parser)

    parser = add_command(
        "preprocess",
        "Extract regional time series from BIDS images.",
        lambda arguments: preprocess.run(arguments, arguments.jobs),
    )
    preprocess.add_arguments(parser)
    _add_worker_options(parser)
    return root_parser


def _format_options_as_flags(message: str, options: Iterable[str]) -> str:
    """Replace `name`, name=True and name="value" in `message` with the flag, for each name in `options`."""
    for name in options:
        flag = "--" + name.replace("_", "-")
        message = message.replace(f"`{name}`", flag).replace(f"{name}=True", flag)
        message = re.sub(rf'\b{name}="([^"]*)"', rf"{flag} \1", message)
    return message


def _print_to_stderr(message: str, arguments: Namespace) -> None:
    """Print `message` to stderr, with the options in `arguments` written as flags.

    A line that consists of name=["a", "b"] becomes the user's whole command with that option added.
    """

    def format_command(match: re.Match[str]) -> str:
        return shlex.join(["cdonbd", *arguments.argv, f"--{match[1]}", *json.loads(match[2])])

    message = _format_options_as_flags(message, vars(arguments))
    print(re.sub(r'(?m)(?<=  )(\w+)=(\[".*"\])$', format_command, message), file=sys.stderr)


def main(argv: Sequence[str] | None = None) -> int:
    """Run the command in `argv` (by default `sys.argv[1:]`), and return its exit status."""
    if isinstance(sys.stdout, TextIOWrapper):
        sys.stdout.reconfigure(encoding="utf-8")  # on Windows, redirected output defaults to a legacy code page
    argv = sys.argv[1:] if argv is None else argv
    arguments = _build_parser().parse_args(argv, Namespace(argv=argv))
    gc.set_threshold(100_000)  # imports and figures allocate many objects and produce little garbage
    atexit.register(gc.freeze)  # skips the final collection, which takes a second or more
    sys.setswitchinterval(2e-4)  # a thread that returns from a compiled kernel need not wait 5 ms for the GIL
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # a cluster's time limit ends a run as Ctrl-C does
    try:
        with handle_interrupts():
            return arguments.run(arguments) or 0
    except (CdonbdError, OSError) as error:
        _print_to_stderr(f"cdonbd: {error}", arguments)
        return 1
    except KeyboardInterrupt:
        print("cdonbd: interrupted. No partial report was written.", file=sys.stderr)
        return 130
