"""Arguments and entry point of `cdonbd preprocess`. The pipeline is imported lazily, to keep `--help` fast."""

from argparse import ArgumentParser, Namespace
from dataclasses import asdict, fields
from pathlib import Path
from typing import TYPE_CHECKING

from cdonbd_lib._utils.errors import CdonbdError
from cdonbd_lib.imaging.options import Options

if TYPE_CHECKING:
    from cdonbd_lib._utils.parallel import Jobs


def add_arguments(parser: ArgumentParser) -> None:
    """Add the arguments of `cdonbd preprocess` to `parser`."""
    add_argument = parser.add_argument
    add_argument("bids_dir", metavar="BIDS_DIR", type=Path, help="directory of raw BIDS data or fMRIPrep output")
    add_argument("out_dir", metavar="OUT_DIR", type=Path, help="directory for participants.tsv and the per-scan files")
    add_argument("level", choices=["participant"], help="BIDS analysis level")
    add_argument(
        "--participant-label",
        "--participant_label",
        metavar="ID",
        nargs="+",
        action="extend",
        default=[],
        help="subject IDs, with or without sub- (default: all subjects)",
    )
    add_argument("--task", help="BIDS task (default: the only task, or else rest)")

    add_argument = parser.add_argument_group("method options (the defaults are the paper's)").add_argument
    add_argument("--atlas", help="aal90, power264 or a label image in MNI space (%(default)s)")
    add_argument("--drop", type=int, metavar="N", help="number of initial volumes to drop (%(default)s)")
    add_argument("--voxel-mm", type=float, metavar="MM", help="voxel size in MNI space (%(default)s)")
    add_argument("--fwhm-mm", type=float, metavar="MM", help="FWHM of the smoothing kernel; 0 for none (%(default)s)")
    add_argument(
        "--band-hz", type=float, nargs=2, metavar=("LOW", "HIGH"), help="passband; HIGH 0: no limit %(default)s"
    )
    add_argument(
        "--nuisance",
        nargs="+",
        action="extend",
        metavar="SIGNAL",
        help="regress out motion, motion24, white_matter, csf, global_signal, cosine or any fMRIPrep confound (none)",
    )

    add_argument = parser.add_argument_group(
        "overrides for failed scans (select them with --participant-label)"
    ).add_argument
    add_argument("--tr", type=float, metavar="SECONDS", help="TR of scans without a valid RepetitionTime")
    add_argument("--ignore-t1w", action="store_true", help="register the BOLD image directly to the template")
    add_argument("--accept-registration", action="store_true", help="accept a failed registration that looks correct")
    add_argument(
        "--min-coverage",
        type=float,
        metavar="FRACTION",
        help="minimum fraction of each region's voxels that have signal (%(default)s)",
    )

    parser.set_defaults(**asdict(Options()))
    parser.set_defaults(nuisance=[])  # argparse cannot extend a tuple


def run(arguments: Namespace, jobs: Jobs) -> int:
    """Run the command. Return exit status 0 if every requested scan is in participants.tsv, and otherwise 1."""
    from cdonbd_lib.app.preprocess.dataset import preprocess_dataset

    options = _build_options(arguments)
    bids_directory = arguments.bids_dir.expanduser().resolve()
    output_directory = arguments.out_dir.expanduser().resolve()
    try:
        is_complete = preprocess_dataset(
            bids_directory, output_directory, arguments.participant_label, arguments.task, options, jobs
        )
    except OSError as error:
        raise CdonbdError(f"Cannot access {error.filename or output_directory}: {error.strerror or error}.") from None
    return 0 if is_complete else 1


def _build_options(arguments: Namespace) -> Options:
    from cdonbd_lib.datasets.atlas import BUILTIN_ATLASES

    values = {field.name: getattr(arguments, field.name) for field in fields(Options)}
    values["band_hz"] = tuple(arguments.band_hz)
    values["nuisance"] = tuple(sorted(set(arguments.nuisance)))
    if arguments.atlas not in BUILTIN_ATLASES:  # a worker may have a different working directory
        values["atlas"] = str(Path(arguments.atlas).expanduser().absolute())
    return Options(**values)
