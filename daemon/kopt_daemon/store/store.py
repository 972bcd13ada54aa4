"""Measurements and runs, kept across restarts."""

import json
import os
from collections.abc import Sequence
from pathlib import Path

from kopt_daemon.core.base import digest
from kopt_daemon.core.device import DeviceFacts
from kopt_daemon.core.errors import InputError
from kopt_daemon.core.finding import Diagnosis
from kopt_daemon.core.home import state_folder
from kopt_daemon.core.outcome import Outcome
from kopt_daemon.core.records import MeasurementRecord, Measurements, RunRecord, TrialRecords
from kopt_daemon.core.run import Exchange, Measurement, Run, Version
from kopt_daemon.core.settings import Settings
from kopt_daemon.core.shape import Shape, WeightedShape
from kopt_daemon.store.database import Database, Transaction, moment, store_for
from kopt_daemon.store.runs import RunLocks


class Store:
    """Opens on first use. Every write is one transaction; trouble with the file is an `UnavailableError`."""

    def __init__(self, path: Path | None = None) -> None:
        shared = path or state_folder() / "store.sqlite"
        self.database = Database(path or store_for(shared), shared)
        self.run_locks = RunLocks(self.database.path)

    async def close(self) -> None:
        await self.database.close()

    async def add_measurement(self, measurement: Measurement, text: str, shape_basis: str = "") -> Measurement:
        """Keeps a measurement with its file's text. A version that a run produced is credited to that author."""
        async with self.database.transaction() as session:
            if authors := await session.run("find_author", fingerprint=measurement.fingerprint):
                measurement = measurement.model_copy(update={"author": authors[0][0]})
            await _add_measurement(session, measurement, shape_basis, await _add_text(session, text))
        return measurement

    async def find_operator(self, fingerprint: str) -> Outcome | None:
        """The verdict on the version that left a kernel like this, if that put other steps in place of its launch."""
        rows = await self.database.read("find_operator", fingerprint=fingerprint)
        return Outcome.model_validate_json(rows[0][0]) if rows else None

    async def follow(self, file: str, kernel: str, fingerprint: str) -> None:
        """Gives a kernel that was moved or copied to `file` the history that it had before."""
        twins = await self.database.read("find_twin", name=kernel, fingerprint=fingerprint)
        if twins and twins[0][1] != canonical(file):
            async with self.database.transaction() as session:
                await _follow(session, file, kernel, fingerprint)

    async def history(
        self, file: str, kernel: str, limit: int, device: DeviceFacts | None = None
    ) -> tuple[MeasurementRecord, ...]:
        """A kernel's latest measurements, oldest first."""
        query = "history_on_device" if device else "history"
        rows = await self.database.read(
            query, file=canonical(file), name=kernel, limit=limit, device=device and device.name
        )
        return tuple(measurement_record(*row) for row in reversed(rows))

    async def measured_files(self) -> list[str]:
        return [file for (file,) in await self.database.read("files")]

    async def measured_kernels(self, file: str) -> list[str]:
        return [name for (name,) in await self.database.read("kernel_names", file=canonical(file))]

    async def find_text(self, fingerprint: str, file: str) -> str | None:
        """The text of a file that held this version, preferring `file` itself."""
        rows = await self.database.read("find_text", fingerprint=fingerprint, file=canonical(file))
        return str(rows[0][0]) if rows else None

    async def save_diagnosis(self, fingerprint: str, device: DeviceFacts, diagnosis: Diagnosis, text: str) -> None:
        async with self.database.transaction() as session:
            await _save_diagnosis(session, fingerprint, device.name, diagnosis, await _add_text(session, text))

    async def find_diagnosis(self, fingerprint: str, device: DeviceFacts, shape: Shape) -> tuple[Diagnosis, str] | None:
        """The latest diagnosis, and the text that its lines refer to."""
        rows = await self.database.read("find_diagnosis", **_key(fingerprint, device.name, shape))
        return (Diagnosis.model_validate_json(rows[0][0]), rows[0][1]) if rows else None

    async def find_stalls(self, kernel: str, code: str) -> list[tuple[str, str, Diagnosis]]:
        """The fingerprint, device and diagnosis of each profile of this machine code, newest first."""
        rows = await self.database.read("find_stalls", name=kernel, code=code)
        return [(fingerprint, device, Diagnosis.model_validate_json(data)) for fingerprint, device, data in rows]

    async def import_measurements(self, imported: Measurements) -> None:
        """Adds those that are new."""
        async with self.database.transaction() as session:
            digests = {given: await _add_text(session, text) for given, text in imported.texts.items()}
            try:
                for record in imported.records:
                    await _add_measurement(session, record.measurement, record.shape_basis, digests[record.text_digest])
                for each in imported.diagnoses:
                    # The report file stayed on the other machine.
                    diagnosis = each.diagnosis.model_copy(update={"report_path": None})
                    await _save_diagnosis(session, each.fingerprint, each.device, diagnosis, digests[each.text_digest])
            except KeyError:
                raise InputError("The export lacks the source of one of its measurements. Export it again.") from None

    async def save_run(self, run: Run, settings: Settings, shapes: Sequence[WeightedShape]) -> None:
        """Adds or updates a run. It must be saved before its versions and exchanges."""
        await self.save_record(RunRecord(run=run, settings=settings, shapes=tuple(shapes)))

    async def save_record(self, record: RunRecord) -> None:
        run = record.run
        async with self.database.transaction() as session:
            await session.run(
                "save_run",
                run_id=run.run_id,
                file=run.file,
                kernel=run.kernel,
                started_at=moment(run.started_at),
                accepted_version=run.offer.version if run.offer else None,
                settings=record.settings.model_dump_json(),
                shapes=json.dumps([shape.model_dump() for shape in record.shapes]),
                data=run.model_dump_json(),
            )
            await _save_trials(session, run.run_id, record)

    async def save_trials(self, run_id: str, trials: TrialRecords) -> None:
        async with self.database.transaction() as session:
            await _save_trials(session, run_id, trials)

    async def progress(self, run_id: str) -> tuple[int, int] | None:
        """How many versions and replies the run has; None if there is no such run."""
        rows = await self.database.read("run_progress", run_id=run_id)
        return (rows[0][0], rows[0][1]) if rows else None

    async def load_run(self, run_id: str, with_trials: bool = True) -> RunRecord:
        rows = await self.database.read("load_run", run_id=run_id)
        if not rows:
            raise InputError(f"There is no run {run_id}. `kopt list` shows those there are.")
        run, settings, shapes = rows[0]
        return RunRecord(
            run=Run.model_validate_json(run),
            settings=Settings.model_validate_json(settings),
            shapes=json.loads(shapes),
            versions=await self.versions(run_id) if with_trials else (),
            exchanges=await self.exchanges(run_id) if with_trials else (),
        )

    async def runs(self, accepted: bool = False, file: str | None = None) -> tuple[Run, ...]:
        """Newest first, without offers and patches. `accepted` keeps those whose result passed the gate."""
        rows = await self.database.read("list_runs", accepted=accepted, file=file)
        return tuple(Run.model_validate_json(data) for (data,) in rows)

    async def dismiss_run(self, run_id: str) -> None:
        async with self.database.transaction() as session:
            await session.run("dismiss_run", run_id=run_id)

    async def save_version(self, run_id: str, version: Version) -> None:
        await self.save_trials(run_id, TrialRecords(versions=(version,)))

    async def versions(self, run_id: str) -> tuple[Version, ...]:
        rows = await self.database.read("list_versions", run_id=run_id)
        return tuple(Version.model_validate_json(data).model_copy(update={"text": text}) for data, text in rows)

    async def save_exchange(self, run_id: str, exchange: Exchange) -> None:
        await self.save_trials(run_id, TrialRecords(exchanges=(exchange,)))

    async def exchanges(self, run_id: str) -> tuple[Exchange, ...]:
        rows = await self.database.read("list_exchanges", run_id=run_id)
        return tuple(Exchange.model_validate_json(data) for (data,) in rows)


def canonical(file: str) -> str:
    """An editor and a shell may reach one file through different links."""
    return os.path.realpath(file)


def _key(fingerprint: str, device: str, shape: Shape) -> dict[str, str]:
    # Cards of one model count as one device: a rented GPU has a new UUID every day.
    return {"fingerprint": fingerprint, "device": device, "shape": json.dumps(shape, sort_keys=True)}


def measurement_record(data: str, shape_basis: str, text_digest: str) -> MeasurementRecord:
    measurement = Measurement.model_validate_json(data)
    return MeasurementRecord(measurement=measurement, shape_basis=shape_basis, text_digest=text_digest)


async def _add_text(session: Transaction, text: str) -> str:
    text_digest = digest(text)
    await session.run("add_text", digest=text_digest, text=text)
    return text_digest


async def _follow(session: Transaction, file: str, name: str, fingerprint: str) -> int:
    """The kernel's id. A new kernel inherits from its twin; a known one does only if the twin's file is gone."""
    file = canonical(file)
    known = await session.run("find_kernel", file=file, name=name)
    if not known:
        await session.run("add_kernel", file=file, name=name)
        await session.run("add_own_ancestry", file=file, name=name)
    ((kernel_id,),) = known or await session.run("find_kernel", file=file, name=name)
    for twin_id, twin_file in await session.run("find_twin", name=name, fingerprint=fingerprint):
        if twin_id != kernel_id and (not known or not Path(twin_file).exists()):
            await session.run("inherit", kernel_id=kernel_id, twin_id=twin_id)
    return int(kernel_id)


async def _add_measurement(session: Transaction, measurement: Measurement, shape_basis: str, text_digest: str) -> None:
    await session.run(
        "add_measurement",
        **_key(measurement.fingerprint, measurement.device.name, measurement.timing.shape),
        kernel_id=await _follow(session, measurement.file, measurement.kernel, measurement.fingerprint),
        shape_basis=shape_basis,
        measured_at=moment(measurement.measured_at),
        text_digest=text_digest,
        data=measurement.model_dump_json(),
    )


async def _save_diagnosis(
    session: Transaction, fingerprint: str, device: str, diagnosis: Diagnosis, text_digest: str
) -> None:
    key = _key(fingerprint, device, diagnosis.shape)
    await session.run("save_diagnosis", **key, text_digest=text_digest, data=diagnosis.model_dump_json())


async def _save_trials(session: Transaction, run_id: str, trials: TrialRecords | RunRecord) -> None:
    for version in trials.versions:
        await session.run(
            "save_version",
            **version.model_dump(include={"number", "author", "fingerprint"}),
            run_id=run_id,
            text_digest=await _add_text(session, version.text),
            data=version.model_copy(update={"text": ""}).model_dump_json(),
        )
    for exchange in trials.exchanges:
        await session.run("save_exchange", run_id=run_id, name=exchange.name, data=exchange.model_dump_json())
