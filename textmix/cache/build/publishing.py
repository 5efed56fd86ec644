"""One task's part in a build: its plan, and the version that its finished jobs make."""

import contextlib
import dataclasses
import errno
import functools
import glob
from collections.abc import Iterator, Sequence

from absl import logging

from textmix import files
from textmix.cache import file_dependencies, identity
from textmix.cache.build import jobs, planning, recutting
from textmix.cache.build.jobs import Job
from textmix.cache.format import integrity, ledger, manifest, numbering, versions
from textmix.cache.format.counts import Counts
from textmix.cache.format.ledger import Group, Ledger, Receipt, SourceFile
from textmix.cache.format.manifest import Manifest, Split
from textmix.cache.read.numberings import compared_features
from textmix.core.errors import TextmixError
from textmix.core.steps import describe
from textmix.definitions import TaskDefinition
from textmix.readers import chunked
from textmix.runtime import threads


@contextlib.contextmanager
def explained(task: str, folder: str) -> Iterator[None]:
    """Has an error name the task and its folder."""
    try:
        yield
    except (TextmixError, OSError) as error:
        if str(error).startswith(f"Task {task!r}"):
            raise
        message = f"Task {task!r}: cannot cache it in {folder}: {describe(error)}"
        if getattr(error, "errno", None) in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
            message += " Make room, and run it again to go on."
        raise TextmixError(message) from error


def _split(name: str, plan: planning.SplitPlan, split_ledger: Ledger) -> Split:
    """Puts the results of a split's jobs together."""
    receipts = split_ledger.receipts
    counts = Counts()
    watched: file_dependencies.Watched = {}
    for receipt in receipts:
        counts.add(receipt.counts)
        watched |= receipt.watched
    if any(receipt.spec != receipts[0].spec for receipt in receipts):
        raise TextmixError(
            f"the jobs of split {name!r} gave examples of different types. Have each step return "
            "the same fields in every run."
        )

    malformed = counts.stats.get("malformed", 0)
    chunked.check_skips(plan.max_skipped_share, counts.records, malformed, ended=True)
    return Split(
        receipts[0].spec,
        [shard for receipt in receipts for shard in receipt.shards],
        counts.stats,
        counts.id_ranges,
        plan.source | {"files": split_ledger.content_digest()},
        counts.weight,
        counts.checksum,
        all(receipt.has_ids for receipt in receipts),
        watched,
    )


def _is_as_hashed(group: planning.PlannedGroup, done: dict[str, Receipt]) -> bool:
    """Returns whether a group's jobs have hashed all its files, and those are still the same."""
    hashed = [
        content for job in group.jobs if job.key in done for content in done[job.key].contents
    ]
    return len(hashed) == len(group.files) and hashed == list(map(identity.content, group.files))


def _may_share_documents(old: Manifest, new: Manifest) -> bool:
    """With another vocabulary, no run can go from one version to the other."""
    is_comparable = old.fingerprint.get("rules") == new.fingerprint.get("rules")
    return not is_comparable or old.fingerprint["vocabularies"] == new.fingerprint["vocabularies"]


class TaskBuild:
    """The build of one task's cache.

    Attributes:
      listed: The source's files, as the plan saw them.
      fingerprint: The task's `identity.of_steps`.
      plans: One for each split.
      jobs: Those that the published version has not run.
    """

    def __init__(
        self,
        task: TaskDefinition,
        folder: str,
        *,
        overwrite: bool,
        seed: int | None,
        least: int,
        most: int | None,
    ):
        self.task = task
        self.folder = folder
        self.listed: files.Listed = {}
        self.fingerprint = identity.of_steps(task)

        old = versions.newest(folder)
        if seed is None:  # New files must not change the draws of the old ones.
            seed = old.seed if old and not overwrite else 0
        generation = (old.generation if old else 0) + overwrite
        self._settings = planning.Settings(folder, seed, generation, least, most)
        ledgers = ledger.read(folder, old.version) if old else {}
        sizes = integrity.sizes(folder) if ledgers else {}
        checker = file_dependencies.Checker()

        def is_whole(receipt: Receipt) -> bool:
            return jobs.is_whole(receipt, sizes, checker)

        self.plans = {}
        self._watcher = file_dependencies.Watcher(task.name, identity.steps_before_mark(task))
        with files.pinned(self.listed), self._watcher.watching():
            for split in task.splits:
                published = None
                if old and split in ledgers:
                    published = planning.Published(old.splits[split], ledgers[split])
                self.plans[split] = planning.plan_split(
                    task, split, self.fingerprint, self._settings, published, is_whole
                )
        self.jobs = [job for plan in self.plans.values() for job in plan.jobs]

    def forget(self) -> None:
        """Frees the source's listings, which may take hundreds of megabytes."""
        for plan in self.plans.values():
            plan.compiled = None

    def runner(self, lanes: int) -> jobs.Runner:
        """Returns a runner for this process, which takes over what the plan has not forgotten."""
        compiled = {split: plan.compiled for split, plan in self.plans.items()}
        self.forget()
        return jobs.Runner(self.task, self.listed, lanes, compiled, self._watcher)

    def receipts(self, wanted: Sequence[Job]) -> dict[str, Receipt]:
        """Returns the receipt of each of these jobs that is done, by its key."""
        listed = files.match(files.join(glob.escape(self.folder), "jobs", "*.json"))
        present = {files.base_name(file.path).removesuffix(".json") for file in listed}
        keys = [job.key for job in wanted if job.key in present]
        if not keys:
            return {}
        read = files.map_requests(
            lambda key: ledger.read_receipt(self.folder, key), keys, [self.folder]
        )
        sizes = integrity.sizes(self.folder)
        checker = file_dependencies.Checker()
        return {
            receipt.key: receipt
            for receipt in read
            if receipt and jobs.is_whole(receipt, sizes, checker)
        }

    def without_outdated(self, done: dict[str, Receipt]) -> dict[str, Receipt]:
        """Removes the receipts of jobs whose files may have been replaced, and returns the others.

        A file that was touched since its job ran, but kept its size and its time, is read to tell.
        """
        doubted = []
        for group in (group for plan in self.plans.values() for group in plan.groups):
            earlier = [job for job in group.jobs if job.key in done]
            if earlier := [job for job in earlier if done[job.key].stamp != job.stamp]:
                doubted.append((functools.partial(_is_as_hashed, group, done), earlier))

        outdated: set[str] = set()
        for is_same, earlier in threads.in_parallel(iter(doubted), threads.count()):
            if not is_same:
                outdated.update(job.key for job in earlier)
        paths = [ledger.receipt_path(self.folder, key) for key in outdated]
        files.map_requests(files.remove, paths, [self.folder])
        return {key: receipt for key, receipt in done.items() if key not in outdated}

    def _missing(self, job: Job) -> TextmixError:
        receipt = ledger.read_receipt(self.folder, job.key)
        if receipt and (changed := file_dependencies.Checker().changed(receipt.watched)):
            return TextmixError(
                f"the file {changed[0]} changed after a step read it, or is another one on a "
                "worker. Cache the task again, in a new process."
            )
        return TextmixError(
            f"a job of split {job.split!r} left no whole files there. Every worker must reach "
            "that folder. Run the command again to go on."
        )

    def _ledger(self, plan: planning.SplitPlan, done: dict[str, Receipt]) -> Ledger:
        groups = []
        for group in plan.groups:
            if group.reused:
                receipts = list(group.reused.receipts)
                contents = [file.content for file in group.reused.files]
            else:
                receipts = [done[job.key] for job in group.jobs]
                contents = [content for receipt in receipts for content in receipt.contents]
            records = [
                SourceFile(name, file.size, ledger.stamp(file), content)
                for name, file, content in zip(group.names, group.files, contents, strict=True)
            ]
            groups.append(Group(records, receipts))
        return Ledger(plan.recipe, groups)

    def _recut(self, split: str, split_ledger: Ledger) -> set[str]:
        """Gives a split the fewest shards that were asked for. Returns the files it replaced."""
        counts = iter(recutting.shard_counts(split_ledger.receipts, self._settings.least))
        replaced = set()
        for group in split_ledger.groups:
            for index, receipt in enumerate(group.receipts):
                count = next(counts)
                if count > len(receipt.shards):
                    target = jobs.destination(self.task, self.folder, split, receipt.key)
                    group.receipts[index] = recutting.recut(receipt, count, target)
                    ledger.write_receipt(self.folder, group.receipts[index])
                    replaced |= {file.file for file in manifest.files_of(receipt.shards)}
        return replaced

    def _number_documents(self, new: Manifest) -> None:
        """Stores which documents of a version are those of the one before, for the runs."""
        old = versions.newest(self.folder)
        if old is None or old.version == new.version or not _may_share_documents(old, new):
            return
        features = compared_features(self.task)
        for name, split in new.splits.items():
            if name not in old.splits or old.splits[name].spec != split.spec:
                continue
            comparison = numbering.Comparison(self.folder, old.splits[name], split, features)
            try:
                earlier = numbering.read(numbering.stem(self.folder, old.version, name))
                earlier = earlier or numbering.Numbering.first(old.version, old.splits[name].rows)
                numbered = comparison.numbering(earlier, new.version)
            except TextmixError as error:  # A build is the remedy for a damaged version.
                logging.warning("Cannot compare with the version %s: %s", old.version, error)
                continue
            numbering.write(numbering.stem(self.folder, new.version, name), numbered)

    def publish(self) -> Manifest:
        """Makes a version of the finished jobs, and returns it."""
        with versions.alone(self.folder):
            done = self.receipts(self.jobs)
            for job in self.jobs:
                if job.key not in done:
                    raise self._missing(job)

            ledgers = {split: self._ledger(plan, done) for split, plan in self.plans.items()}
            replaced = set()
            for split, split_ledger in ledgers.items():
                replaced |= self._recut(split, split_ledger)
            new = self._version(ledgers)
            if faults := integrity.size_faults(self.folder, new.files()):
                raise TextmixError(f"{faults[0]} It may have been pruned. Run this again.")
            self._number_documents(new)
            versions.publish(self.folder, new, ledgers)

            versions.remove_unfinished(self.folder, set(done))
            if replaced:
                for version in versions.every(self.folder):
                    replaced -= {file.file for file in version.files()}
                paths = [files.join(self.folder, name) for name in replaced]
                files.map_requests(files.remove, paths, [self.folder])
        return new

    def _version(self, ledgers: dict[str, Ledger]) -> Manifest:
        cached = {split: _split(split, self.plans[split], ledgers[split]) for split in ledgers}
        settings = self._settings
        new = Manifest(self.task.name, settings.seed, self.fingerprint, cached, version="")
        content = new.to_bytes()

        # A build that changes nothing, such as one that ran beside another, makes no new version.
        old = versions.newest(self.folder)
        earlier = [old.version] if old else versions.names(self.folder)
        number = manifest.number_of(earlier[0]) if earlier else 0
        if old is None or old.version != manifest.version_name(number, content):
            number += 1
        version = manifest.version_name(number, content)
        return dataclasses.replace(new, version=version, generation=settings.generation)
