"""The `unireid` command."""

import argparse
import atexit
import gc
import io
import json
import os
import sys
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from unireid.utils.errors import NO_MEMORY, UserError, lacks_memory, printable

BENCHMARKS = ["stage2", "scoring"]
OWN_DATA = "a CSV file, or a folder with a folder for each person"
SAVED_MODEL = "siglip, clip, a saved model such as outputs/laptop/model, or an RDE or IRRA file"
PROFILES = "smoke, demo (the default), laptop, laptop_clip, workstation, paper, or a YAML file"


def main(arguments: Sequence[str] | None = None) -> int:
    options = _parser().parse_args(arguments)
    options.arguments = sys.argv[1:] if arguments is None else arguments
    if isinstance(sys.stdout, io.TextIOWrapper):  # A path may hold what the terminal's encoding lacks.
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        with warnings.catch_warnings(), _with_rare_garbage_collection():
            for category in DeprecationWarning, FutureWarning:  # They are for programmers.
                warnings.simplefilter("ignore", category)
            warnings.showwarning = lambda message, *_, **__: _say(printable(str(message)))
            status = options.command(options)
        sys.stdout.flush()  # so that a closed pipe is met here
        return status
    except BrokenPipeError:  # as after `| head`
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 0
    except (UserError, OSError) as error:
        _say(str(error))
        return 1
    except (MemoryError, RuntimeError) as error:
        if not lacks_memory(error):
            raise
        _say(NO_MEMORY)
        return 1
    except KeyboardInterrupt:
        print(file=sys.stderr)
        _say(f"interrupted. {getattr(options, 'after_interruption', '')}")
        return 130


@contextmanager
def _with_rare_garbage_collection() -> Iterator[None]:
    """Imports make many objects that all stay. Looking for garbage among them slows a short command."""
    usual = gc.get_threshold()
    gc.set_threshold(200_000)
    try:
        yield
    finally:
        gc.set_threshold(*usual)
        atexit.register(gc.freeze)  # The interpreter would look once more as it ends.


def _say(message: str) -> None:
    print(f"unireid: {message}", file=sys.stderr)


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="unireid", description="One vision encoder for photo and text queries."
    )
    commands = parser.add_subparsers(required=True, metavar="COMMAND")

    study = commands.add_parser("study", help="run the notebooks, and leave tables, figures and a report")
    study.add_argument("--only", nargs="+", default=[], metavar="NN", help="notebook numbers, such as 00 02")
    study.add_argument(
        "--processes",
        type=int,
        metavar="N",
        help="share each run among N GPUs (by default paper gives each GPU a run of its own)",
    )
    study.add_argument("--train-only", action="store_true", help="train the runs, and execute no notebook")
    study.add_argument(
        "--json", action="store_true", help="with --dry-run: each run's id, and what it waits for"
    )
    study.add_argument("--run", metavar="ID", help="train and score only this run, as a cluster's job does")
    study.set_defaults(command=_study)

    sweep = commands.add_parser("sweep", help="compare values of some settings on the validation people")
    sweep.add_argument(
        "--notebook", default="", metavar="NN", help="sweep its arms (default: the two-stage arm)"
    )
    sweep.add_argument("--arms", nargs="+", default=[], metavar="ARM", help="only these of them")
    sweep.set_defaults(command=_sweep)

    for command, example in ((study, "stage1.epochs=2"), (sweep, "stage2.loss.margin=0.1,0.2,0.4")):
        add = command.add_argument
        add("--profile", default="demo", metavar="NAME|FILE", help=PROFILES)
        add("--seeds", nargs="+", type=int, default=[0], metavar="SEED", help="training seeds (default: 0)")
        add("--data-root", type=Path, metavar="DIR", help="the folder that holds the real data sets")
        add("--out", type=Path, metavar="DIR", help="where results go (default: outputs)")
        add(
            "--set",
            nargs="+",
            action="extend",
            default=[],
            metavar="KEY=VALUE",
            help=f"change the profile: {example}",
        )
        add("--dry-run", action="store_true", help="list the runs and their cost, and train nothing")
        add(
            "--notebooks",
            type=Path,
            metavar="DIR",
            help="default: ./notebooks if copied there, else built in",
        )
        command.set_defaults(after_interruption="The same command carries on from the last checkpoint.")

    notebooks = commands.add_parser("notebooks", help="copy the notebooks out, to read and edit them")
    notebooks.add_argument("folder", type=Path, nargs="?", default="notebooks", metavar="DIR")
    notebooks.set_defaults(command=_notebooks)

    audit = commands.add_parser("audit", help="count some data, and find its faults and shared people")
    place = audit.add_mutually_exclusive_group(required=True)
    place.add_argument("data", type=Path, nargs="?", metavar="DATA", help=OWN_DATA)
    place.add_argument("--data-root", type=Path, metavar="DIR", help="the folder that holds the data sets")
    audit.add_argument("--json", action="store_true")
    audit.set_defaults(command=_audit)

    finetune = commands.add_parser("finetune", help="train a model further, on your own people")
    finetune.add_argument("model", type=Path, metavar="MODEL", help=SAVED_MODEL)
    finetune.add_argument("data", type=Path, metavar="DATA", help=OWN_DATA)
    finetune.add_argument("--out", type=Path, required=True, metavar="DIR", help="a new folder for the model")
    finetune.add_argument("--steps", type=int, default=300, metavar="N", help="for each stage (default: 300)")
    finetune.add_argument("--rate", type=float, help="the encoder's learning rate (default: by its kind)")
    finetune.add_argument(
        "--blocks",
        type=lambda word: int(word) if word.isdecimal() else word,
        default="auto",
        metavar="N|all",
        help="train only the last N blocks (default: all, but 2 of CLIP or SigLIP on a CPU without bf16)",
    )
    finetune.add_argument("--seed", type=int, default=0, help="for training, and for a split that is drawn")
    finetune.set_defaults(
        command=_finetune, after_interruption="The same command carries on from its checkpoint."
    )

    evaluate = commands.add_parser("evaluate", help="score a model on a data set's test people")
    evaluate.add_argument("model", type=Path, metavar="MODEL", help=SAVED_MODEL)
    evaluate.add_argument("data", type=Path, metavar="DATA", help=f"a public set's folder, {OWN_DATA}")
    evaluate.add_argument("--rerank", action="store_true", help="with k-reciprocal re-ranking")
    evaluate.add_argument("--per-camera", action="store_true", help="standardise photos within each camera")
    evaluate.add_argument("--json", action="store_true")
    evaluate.set_defaults(command=_evaluate)

    for command in (finetune, evaluate):
        command.add_argument(
            "--people",
            metavar="NAME",
            help="a new name, if its identities mean other people than the model knows by them",
        )

    export = commands.add_parser("export", help="write a model's encoders as ONNX")
    export.add_argument("model", type=Path, metavar="MODEL", help=SAVED_MODEL)
    export.add_argument("--out", type=Path, required=True, metavar="DIR", help="a new folder")
    export.set_defaults(command=_export)

    index = commands.add_parser("index", help="embed a folder of person crops, to search it")
    index.add_argument("model", type=Path, metavar="MODEL", help=SAVED_MODEL)
    index.add_argument("folder", type=Path, metavar="IMAGE_DIR")
    index.add_argument("--out", type=Path, required=True, metavar="INDEX", help="a folder for the index")
    index.set_defaults(
        command=_index, after_interruption="An earlier index is as it was, and the same command carries on."
    )

    search = commands.add_parser("search", help="rank an index's pictures by a description or a photo")
    search.add_argument("index", type=Path, metavar="INDEX")
    query = search.add_mutually_exclusive_group(required=True)
    query.add_argument("--text", help="a description")
    query.add_argument(
        "--image", type=Path, metavar="FILE|DIR", help="a crop of one person, or a folder of such"
    )
    search.add_argument("--top", type=int, default=10, metavar="K", help="how many results (default: 10)")
    search.add_argument(
        "--min-score", type=float, default=-1, metavar="COSINE", help="`evaluate` suggests one"
    )
    search.add_argument("--json", action="store_true")
    search.add_argument("--sheet", type=Path, metavar="FILE.png", help="also draw a contact sheet")
    search.add_argument("--model", type=Path, help="where the index's model is now, if it has moved")
    search.set_defaults(command=_search)

    benchmark = commands.add_parser("benchmark", help="measure speed and memory against plain baselines")
    benchmark.add_argument("--only", nargs="+", choices=BENCHMARKS, default=BENCHMARKS)
    benchmark.add_argument("--tiny", action="store_true", help="try the command; its figures mean nothing")
    benchmark.set_defaults(command=_benchmark)

    for command in (study, sweep, finetune, evaluate, index, search, benchmark):
        command.add_argument("--device", default="auto", help="auto, cpu, cuda, cuda:1 or mps")
    return parser


def _parameters(options: argparse.Namespace) -> Any:
    # Each command imports what it needs, so that `--help` does not wait for torch.
    from unireid.study.parameters import Parameters

    if malformed := [change for change in options.set if "=" not in change]:
        raise UserError(f"--set takes KEY=VALUE, such as stage1.epochs=2, not {malformed[0]!r}.")
    given = {name: getattr(options, name) for name in ("profile", "seeds", "data_root", "out", "device")}
    return Parameters.parse(given | {"plan_only": options.dry_run}, "options")


def _sweep(options: argparse.Namespace) -> int:
    from unireid.batch.sweep import sweep
    from unireid.study.parameters import parse_value

    parameters = _parameters(options)
    values: dict[str, list[Any]] = {}
    for key, listed in (change.split("=", 1) for change in options.set):
        values.setdefault(key, []).extend(parse_value(f"[{listed}]") or [None])
    sweep(parameters, values, options.notebook, options.arms, options.notebooks)
    return 0


def _study(options: argparse.Namespace) -> int:
    from unireid.batch.forks import start_importing

    start_importing()
    from unireid.batch.runner import run_study
    from unireid.study.parameters import parse_value

    changes = (change.split("=", 1) for change in options.set)
    parameters = _parameters(options).but(overrides={key: parse_value(value) for key, value in changes})
    if options.json and not options.dry_run:
        raise UserError("--json lists the runs of a --dry-run. Give both.")
    if options.run is not None and (options.dry_run or options.processes):
        raise UserError("--run goes with neither --dry-run nor --processes. For several GPUs, use torchrun.")
    if options.processes is not None and options.processes < 1:
        raise UserError("--processes must be 1 or more.")
    how = {name: getattr(options, name) for name in ("processes", "train_only", "run", "arguments")}
    if failures := run_study(parameters, options.only, folder=options.notebooks, as_json=options.json, **how):
        raise UserError("\n".join([f"{len(failures)} failed.", *failures]))
    return 0


def _audit(options: argparse.Namespace) -> int:
    from unireid.data.audit import as_text, audit

    report = audit((options.data or options.data_root).expanduser())
    print(json.dumps(report, indent=1) if options.json else as_text(report))
    return 0 if report["passed"] else 1


def _notebooks(options: argparse.Namespace) -> int:
    from unireid.batch.notebooks import copy_notebooks

    for name, is_copied in copy_notebooks(folder := options.folder.expanduser()).items():
        print(f"Copied {folder / name}" if is_copied else f"Kept your {folder / name}")
    flag = "" if folder == Path("notebooks") else f" --notebooks {folder}"
    print(f"Edit them with `jupyter lab {folder}`, and run them with `unireid study{flag}`.")
    return 0


def _finetune(options: argparse.Namespace) -> int:
    from unireid.finetune import finetune
    from unireid.utils.memory import keep_memory

    keep_memory()
    how = {name: getattr(options, name) for name in ("steps", "rate", "blocks", "seed", "people", "device")}
    scores = finetune(options.model, options.data, options.out, **how)
    shown = scores.to_string(float_format="{:.1f}".format, na_rep="")
    print("Too few people were held out, so there are no scores." if scores.empty else shown)
    print(f"The model is in {options.out}, with each person's split in split.csv.")
    return 0


def _evaluate(options: argparse.Namespace) -> int:
    from unireid.assess import as_text, assess

    how = {name: getattr(options, name) for name in ("rerank", "per_camera", "people", "device")}
    rows = assess(options.model, options.data, **how)
    print(json.dumps(rows.to_dict("records"), indent=1) if options.json else as_text(rows))
    return 0


def _export(options: argparse.Namespace) -> int:
    from unireid.export import export

    error = export(options.model, options.out)
    print(f"Exported to {options.out}. On some samples, ONNX Runtime is within {error:.0e} of unireid.")
    print("preprocessing.json there says how to feed the graphs.")
    return 0


def _index(options: argparse.Namespace) -> int:
    from unireid.search import build_index

    index = build_index(options.model, options.folder, options.out, device=options.device)
    print(f"Indexed {len(index.files):,} pictures in {options.out}, and skipped {len(index.skipped):,}.")
    if index.embedded < len(index.files):
        print(f"Only {index.embedded:,} of them were new or changed.")
    return 0


def _search(options: argparse.Namespace) -> int:
    from unireid.search import open_index

    if sheet := options.sheet and options.sheet.expanduser():
        from unireid.utils.files import atomic_write, require_own
        from unireid.views.pictures import contact_sheet
        from unireid.views.style import is_signed, save_figure

        if sheet.suffix.lower() != ".png":
            raise UserError(f"--sheet takes the name of a .png file, not {sheet}.")
        if options.image and options.image.expanduser().resolve() == sheet.resolve():
            raise UserError(f"{sheet} is the query, and would be lost. Give --sheet another name.")
        if options.image and options.image.expanduser().is_dir():
            raise UserError("A contact sheet shows one query. Give --image one file, or leave out --sheet.")
        require_own(sheet, is_signed)
    index = open_index(options.index, model=options.model, device=options.device)
    found = index.search(options.text, options.image, options.top, options.min_score)
    rows, lines = found.to_dict("records"), ["rank   score  path"]
    for row in rows:
        lines += [f"For {printable(row['query'])}:"] if row["rank"] == 1 and "query" in row else []
        lines.append(f"{row['rank']:4}  {row['score']:6.3f}  {printable(row['path'])}")
    if "query" in found and rows and options.min_score > -1:
        _say(f"{found['query'].nunique():,} queries have a match. The others are not listed.")
    if not rows:
        _say(
            f"No picture scores {options.min_score} or more."
            if options.min_score > -1
            else "Nothing was found."
        )
    if sheet:
        figure = contact_sheet(found, options.text or options.image.name)
        source = "The model was trained on simulated people. " * index.model.spec.simulated
        with atomic_write(sheet, is_signed) as draft:
            save_figure(figure, draft, f"{source}A match is not an identification.")
    print(json.dumps(rows, indent=1) if options.json else "\n".join(lines))
    return 0


def _benchmark(options: argparse.Namespace) -> int:
    from unireid import speed
    from unireid.utils.devices import pick_device

    device = pick_device(options.device)
    for measure in (getattr(speed, name) for name in options.only):
        print(f"\n{measure.__doc__}", flush=True)
        print(measure(device, options.tiny).round(2).to_string(na_rep=""), flush=True)
    return 0
