"""`kopt export` and `import`. An import reads only the JSON files; the rest of a run's folder is for people."""

import io
from pathlib import Path

from kopt_daemon.cli.command import Answer, Session
from kopt_daemon.cli.documents import read_document, write_document, write_file
from kopt_daemon.cli.patches import patch_bytes
from kopt_daemon.cli.runs import draw_record
from kopt_daemon.model.errors import InputError, KoptError
from kopt_daemon.model.experiment import experiments
from kopt_daemon.model.records import Measurements, RunRecord
from kopt_daemon.model.wording import counted
from kopt_daemon.service import protocol

RUN_FILE = "run.json"
_KNOWLEDGE_FILE = "knowledge.json"
_WRITER = "kopt export"


async def export(session: Session) -> Answer:
    options = session.options
    if options.run and options.knowledge:
        raise InputError("--knowledge exports what all runs learned. Give either it or a run.")
    record = await session.call(protocol.LoadRunRequest(run=options.run)) if options.run else None
    folder = Path(options.output or f"kopt-{record.run.run_id if record else 'export'}").absolute()
    _require_ours(folder)
    if record is None:
        return _tally("Exported", await _export_store(session, folder), f" to {folder}.", folder=str(folder))
    _write_run(folder, record)
    if record.run.python:
        return _tally("Exported", {"run": 1}, f" to {folder}.", folder=str(folder), runner=None)
    try:
        runner = await session.call(protocol.RunnerRequest(run_id=record.run.run_id))
    except KoptError as error:
        ending = f" to {folder}, with no runner: {error}"
        return _tally("Exported", {"run": 1}, ending, folder=str(folder), runner=None, reason=str(error))
    write_file(folder / runner.path, runner.text)
    return _tally("Exported", {"run": 1}, f" to {folder}.", folder=str(folder), runner=str(folder / runner.path))


async def import_folder(session: Session) -> Answer:
    folder = Path(session.options.folder)
    if folder.name == RUN_FILE:
        folder = folder.parent
    runs = [*folder.glob(RUN_FILE), *sorted(folder.glob(f"runs/*/{RUN_FILE}"))]
    histories, knowledge = sorted(folder.glob("history/*.json")), list(folder.glob(_KNOWLEDGE_FILE))
    if not runs + histories + knowledge:
        raise InputError(f"{folder} holds no export. Name a folder that `{_WRITER}` wrote.")
    counts = {"run": 0, "measurement": 0, "lesson": 0}
    for path in histories:
        measurements = read_document(path, Measurements, _WRITER)
        await session.call(protocol.ImportRequest(measurements=measurements))
        counts["measurement"] += len(measurements.records)
    for path in knowledge:
        lessons = read_document(path, protocol.Lessons, _WRITER).lessons
        await session.call(protocol.ImportRequest(lessons=lessons))
        counts["lesson"] += len(lessons)
    taken = dict([await import_run(session, path) for path in runs])
    counts["run"] = sum(taken.values())
    behind = "".join(f" The store's own {run_id} is further on, and stays." for run_id in taken if not taken[run_id])
    return _tally("Imported", counts, f".{behind}", run_ids=list(taken))


async def import_run(session: Session, path: Path) -> tuple[str, bool]:
    """The run's id, and whether the store took it."""
    record = read_document(path, RunRecord, _WRITER)
    return record.run.run_id, not (await session.call(protocol.ImportRequest(run=record))).kept_local


async def _export_store(session: Session, folder: Path) -> dict[str, int]:
    lessons = await session.call(protocol.KnowledgeRequest())
    write_document(folder / _KNOWLEDGE_FILE, lessons)
    if session.options.knowledge:
        return {"lesson": len(lessons.lessons)}
    runs = (await session.call(protocol.ListRunsRequest())).runs
    for run in runs:
        _write_run(folder / "runs" / run.run_id, await session.call(protocol.LoadRunRequest(run=run.run_id)))
    measured = 0
    for number, file in enumerate((await session.call(protocol.MeasuredFilesRequest())).files):
        measurements = await session.call(protocol.ExportMeasurementsRequest(file=file))
        write_document(folder / "history" / f"{number:05}.json", measurements)
        measured += len(measurements.records)
    return {"run": len(runs), "measurement": measured, "lesson": len(lessons.lessons)}


def _write_run(folder: Path, record: RunRecord) -> None:
    from kopt_daemon.cli.screen import Screen

    write_document(folder / RUN_FILE, record)
    report = io.StringIO()
    draw_record(Screen(report), record)
    patch = record.run.patch and patch_bytes(record.run.patch, record.run.offer.changes if record.run.offer else ())
    files = {"report.txt": report.getvalue(), "best.patch": patch}
    suffix = "py" if record.run.python else "cu"
    files |= {f"versions/v{version.number}.{suffix}": version.text for version in record.versions}
    files[f"best.{suffix}"] = record.versions[record.run.offer.version].text if record.run.offer else None
    files["experiments.jsonl"] = "".join(f"{experiment.model_dump_json()}\n" for experiment in experiments(record))
    for exchange in record.exchanges:
        files |= {
            f"model/{exchange.name}.prompt.md": exchange.prompt,
            f"model/{exchange.name}.reply.md": exchange.reply,
        }
    for name, text in files.items():
        if text is not None:
            write_file(folder / name, text)


def _require_ours(folder: Path) -> None:
    earlier_export = (folder / RUN_FILE).exists() or (folder / _KNOWLEDGE_FILE).exists()
    if folder.is_dir() and not earlier_export and any(folder.iterdir()):
        raise InputError(f"{folder} holds other files, which an export could overwrite. Name a new folder with -o.")


def _tally(verb: str, counts: dict[str, int], ending: str, **data: object) -> Answer:
    listed = ", ".join(counted(count, noun) for noun, count in counts.items() if count) or "nothing"
    totals = {f"{noun}s": count for noun, count in counts.items()}
    return Answer(data | totals, lambda screen: screen.line(f"{verb} {listed}{ending}"))
