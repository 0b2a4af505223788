"""`snn data`: published datasets to snapshots."""

import argparse
import math
from collections.abc import Sequence

from snn.errors import SnnError
from snn.execution import flags
from snn.training.convert.events import read_nmnist, read_shd
from snn.training.convert.images import read_digits, read_mnist, read_plain_arrays
from snn.training.convert.splits import Splits, snapshot_path, splits_folder, write_splits
from snn.training.convert.spoken_digits import read_spoken_digits

# What each dataset's sources are, and the fewest and most of them.
_SOURCES: dict[str, tuple[str, int, float]] = {
    "digits": ("no source: scikit-learn ships them", 0, 0),
    "mnist": ("a folder of IDX files, a CSV file or Keras's mnist.npz", 1, 1),
    "nmnist": ("folders or zip files that hold Train/<label>/*.bin and Test/<label>/*.bin", 1, 2),
    "shd": ("HDF5 files such as shd_train.h5 and shd_test.h5, or their folder", 1, 3),
    "ssc": ("HDF5 files such as ssc_train.h5, ssc_valid.h5 and ssc_test.h5, or their folder", 1, 3),
    "spoken_digits": ("folders or zip files that hold <digit>_<speaker>_<take>.wav", 1, math.inf),
    "arrays": ("FEATURES.npy LABELS.npy, or one NPZ with `features` and `labels`", 1, 2),
}


def read_dataset(
    dataset: str, sources: Sequence[str], scale: float = 1.0, sequences: bool = False, test_speaker: str | None = None
) -> Splits:
    """The splits of one of the datasets that `snn data` knows."""
    expected, fewest, most = _SOURCES[dataset]
    if not fewest <= len(sources) <= most:
        raise SnnError(f"{dataset} takes {expected}; got {len(sources)} paths")
    if test_speaker is not None and dataset != "spoken_digits":
        raise SnnError(f"--test-speaker is for spoken_digits, not {dataset}")
    if dataset == "arrays":
        return read_plain_arrays(*sources, scale=scale, sequences=sequences)
    if scale != 1 or sequences:
        raise SnnError(f"--scale and --sequences are for plain arrays; {dataset} has its own scale and layout")
    if dataset == "digits":
        return read_digits()
    if dataset == "mnist":
        return read_mnist(sources[0])
    if dataset == "spoken_digits":
        return read_spoken_digits(*sources, test_speaker=test_speaker)
    return read_nmnist(*sources) if dataset == "nmnist" else read_shd(*sources)


def add_speaker_flag(parser: argparse.ArgumentParser) -> None:
    text = "spoken digits: test on all of this speaker's recordings, in place of everybody's takes 0 to 4"
    parser.add_argument("--test-speaker", metavar="NAME", help=text)


def main(argv: Sequence[str]) -> None:
    sources = "\n".join(f"  {name:<15}{text}" for name, (text, _, _) in _SOURCES.items())
    parser = argparse.ArgumentParser(
        prog="snn data",
        description="Write a dataset as train.npz, validation.npz and test.npz snapshots.\n"
        "A split that the source lacks is drawn from its training samples, class by class.",
        epilog=f"sources:\n{sources}\n\nexample:\n  snn data nmnist Train.zip Test.zip --out-dir data/nmnist",
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument("dataset", choices=_SOURCES)
    parser.add_argument("sources", nargs="*", metavar="SOURCE")
    flags.add_output_flags(parser)
    parser.add_argument("--test-fraction", type=float, default=0.2, help="default: %(default)s")
    parser.add_argument("--validation-fraction", type=float, default=0.1, help="of the rest; default: %(default)s")
    flags.add_seed_flag(parser, "the splits")
    parser.add_argument("--scale", type=float, default=1.0, help="divides plain arrays; 255 for byte pixels")
    text = "plain arrays are (samples, time, channels): keep their time axis, which is otherwise flattened"
    parser.add_argument("--sequences", action="store_true", help=text)
    add_speaker_flag(parser)
    args = parser.parse_intermixed_args(argv)
    with splits_folder(args.out_dir, overwrite=args.overwrite, sources=args.sources):
        counts = write_splits(
            read_dataset(args.dataset, args.sources, args.scale, args.sequences, args.test_speaker),
            args.out_dir,
            validation_fraction=args.validation_fraction,
            test_fraction=args.test_fraction,
            seed=args.seed,
            overwrite=args.overwrite,
            sources=args.sources,
        )
    for split, count in counts.items():
        print(f"{snapshot_path(args.out_dir, split)}: {count:,} samples")
